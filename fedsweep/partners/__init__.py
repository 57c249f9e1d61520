"""Valuing real partners: from their files, from summaries or by retraining."""
