"""Implementations of `Backend`: where and how the compiled programs run."""
