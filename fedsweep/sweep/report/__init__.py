"""This package writes a sweep's report: its findings, figures and tables.

It uses the terms that ``fedsweep.sweep.analysis`` defines.
"""
