"""Runs vertical payouts over many datasets and seeds, and analyses and reports the results."""
