"""Flower strategies inside a sweep, and valuation inside a Flower app."""
