"""The MLflow mirror of the record."""
