"""The effective sample size (ESS) estimator that is applied to jaxino and to every peer."""

import numpy as np

from jaxino.diagnostics.autocorrelation import estimate_moment_times

MAX_VALUES = 30_000_000
BLOCK_VALUES = 1_000_000
# A column is constant if its standard deviation is below this fraction of its absolute mean or of
# the largest standard deviation: its variation is rounding error.
CONSTANT_TOLERANCE = 1e-11


def estimate_column_ess(draws, max_values=MAX_VALUES):
    """Estimate the ESS of x and of (x - mean)^2, with shape (2, column).

    `draws` has shape (chain, draw, column). Constant columns have infinite ESS. If `draws` has more
    than `max_values` elements, the autocorrelation times come from a subset of the chains.
    """
    chain_count, draw_count, column_count = draws.shape
    subset = draws[: max(max_values // (draw_count * column_count), 2)]
    times = np.empty((2, column_count))
    scales, magnitudes = np.empty(column_count), np.empty(column_count)
    block_size = max(BLOCK_VALUES // (len(subset) * draw_count), 8)
    for start in range(0, column_count, block_size):
        columns = slice(start, start + block_size)
        block = subset[..., columns].astype(np.float64)
        times[:, columns] = estimate_moment_times(block)
        scales[columns], magnitudes[columns] = block.std((0, 1)), np.abs(block.mean((0, 1)))
    is_nonconstant = scales > CONSTANT_TOLERANCE * np.maximum(magnitudes, scales.max())
    return np.where(is_nonconstant, chain_count * draw_count / times, np.inf)


def estimate_min_ess(draws):
    """Estimate the minimum ESS over the columns of x and of (x - mean)^2."""
    return float(estimate_column_ess(draws).min())
