"""Copying the stored results of a sweep to MLflow, which is only a view of them."""
