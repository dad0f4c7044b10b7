"""Checks of convexity, precision and convergence."""
