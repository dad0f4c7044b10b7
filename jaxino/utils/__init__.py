"""Helpers that know nothing about sampling."""
