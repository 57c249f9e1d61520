"""A sweep's report: its findings, figures and tables."""
