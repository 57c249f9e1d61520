"""Datasets, their division among clients, and augmentation."""
