"""Values partners by training a federation for each coalition of them.

This is the only way of valuing partners that runs a sweep.
"""
