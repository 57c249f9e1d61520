"""This package reads a user's table, infers its columns' types, checks it and encodes it."""
