"""Searching for each strategy's best settings with Ray Tune."""
