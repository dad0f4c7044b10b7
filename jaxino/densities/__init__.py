"""Implementations of `Density`."""
