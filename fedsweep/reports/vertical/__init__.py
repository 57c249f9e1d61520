"""The vertical study's report."""
