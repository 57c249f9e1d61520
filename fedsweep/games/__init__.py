"""Cooperative games: a game is a vector of 2^n values indexed by bit mask (player i is bit i)."""

from fedsweep.games.semivalues import banzhaf, shapley

__all__ = ["banzhaf", "shapley"]
