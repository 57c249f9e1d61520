"""The kinds of study: each has a config, a grid and an executor."""
