"""Valuing real partners from their own files, with no config."""
