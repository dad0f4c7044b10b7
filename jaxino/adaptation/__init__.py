"""Warm-up, in pure JAX."""
