"""This package searches for each strategy's best settings with Ray Tune."""
