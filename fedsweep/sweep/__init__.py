"""A sweep is a grid of simulated federations. This package takes it from config to report."""
