"""The benchmark of `python -m benchmarks --gpu`, and `launches`, a check that needs no GPU."""
