"""Sweeps: grids of simulated federations, from their config to their report."""
