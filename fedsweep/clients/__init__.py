"""Named clients: reading their files, turning their rows into sums, and valuing those rows.

Sweeps and the valuation of partners both build on this package.
"""
