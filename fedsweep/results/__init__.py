"""The record: a sweep folder's stored format, written and read."""
