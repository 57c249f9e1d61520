"""Shards on Ray, for any kind of study."""
