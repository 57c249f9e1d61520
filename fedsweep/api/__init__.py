"""Holds the public functions, which the ``fedsweep`` package exports."""
