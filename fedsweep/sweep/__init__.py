"""Sweeps: config, plan, scheduling on Ray, tuning."""
