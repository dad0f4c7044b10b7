"""Benchmarks of jaxino and its peers. Run `python -m benchmarks --help` in the repository root."""
