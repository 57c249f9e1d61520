"""Runs Flower strategies inside a sweep, and values clients inside a Flower app.

See docs/reference/flower.md.
"""

from fedsweep.flower.wrapper import record

__all__ = ["record"]
