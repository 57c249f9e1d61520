"""The stored results: how a sweep folder is written and read. See docs/reference/format.md."""
