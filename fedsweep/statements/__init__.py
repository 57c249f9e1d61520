"""Payout statements, whichever method decided them.

A method measures ``Evidence`` and solves it to a ``Valuation``. A ``Statement`` turns that and a
budget into amounts of money, and ``verify`` computes a saved one again.
"""
