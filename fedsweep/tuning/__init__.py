"""Searching each strategy's settings with Ray Tune."""
