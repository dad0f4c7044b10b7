"""Arguments, samplers and results, on the host."""
