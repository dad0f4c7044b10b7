"""Implementations of `Domain`."""
