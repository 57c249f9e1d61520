"""The study's results, computed from stored games: contributions, measures and exported tables."""
