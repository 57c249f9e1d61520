"""Reads named clients' files, turns their rows into sums, and values those rows.

A named client has data of its own, unlike one that gets a random part of a dataset. Sweeps and the
valuation of partners both build on this package.
"""
