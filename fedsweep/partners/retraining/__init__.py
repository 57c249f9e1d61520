"""Valuing partners by training a federation for each coalition. Only this part runs a sweep."""
