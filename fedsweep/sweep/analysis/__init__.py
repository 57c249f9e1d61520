"""The numbers of a finished sweep: contributions, their statistics, and comparisons of methods."""
