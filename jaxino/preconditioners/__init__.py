"""Implementations of `Preconditioner`."""
