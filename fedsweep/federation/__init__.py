"""The engine: many federations trained at once, with each round's game."""
