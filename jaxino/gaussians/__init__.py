"""A Gaussian in a box: its sequential conditional proposal, and the estimator and step built on it.

Arrays have their coordinates on the leading axes. Any further axes are a batch of problems.
"""
