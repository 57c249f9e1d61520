"""Values real partners from their files, from their summaries, or by retraining."""
