"""`warm_up` and `sample`."""
