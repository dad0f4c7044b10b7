"""Autocorrelation times on the host, which estimate ESS precisely even from few chains."""

import numpy as np


def estimate_autocorrelation_times(series: np.ndarray) -> np.ndarray:
    """Estimate the integrated autocorrelation time of each column of `series`.

    `series` has shape (column, chain, draw). Centring on the pooled mean adds the between-chain
    variance, so chains with different means are correlated at every lag. It also avoids the bias of
    per-chain centring on short chains.
    """
    draw_count = series.shape[-1]
    lag_count = 2 * max(draw_count // 4, 1)
    centred = series - series.mean(axis=(1, 2), keepdims=True)
    fft_length = min(n << ((draw_count + lag_count - 1) // n).bit_length() for n in (4, 5, 6))
    spectrum = np.fft.rfft(centred, fft_length)
    power = (spectrum.real**2 + spectrum.imag**2).mean(axis=1, dtype=np.float64)
    covariance = np.fft.irfft(power, fft_length)[:, :lag_count] / (
        draw_count - np.arange(lag_count)
    )
    correlation = covariance / np.maximum(covariance[:, :1], np.finfo(float).tiny)
    # Geyer's initial monotone sequence: sums of adjacent lags are positive and decreasing.
    pair_sums = np.minimum.accumulate(correlation[:, ::2] + correlation[:, 1::2], axis=1)
    return np.maximum(2 * np.maximum(pair_sums, 0).sum(axis=1) - 1, 1)


def estimate_moment_times(draws: np.ndarray) -> np.ndarray:
    """Return the times of x and of (x - mean)^2, for `draws` of shape (chain, draw, column)."""
    centred = draws - draws.mean((0, 1), dtype=np.float64).astype(draws.dtype)
    centred /= np.maximum(abs(centred).max((0, 1)), np.finfo(draws.dtype).tiny)
    series = np.ascontiguousarray(centred.transpose(2, 0, 1), np.float32)
    return np.stack([estimate_autocorrelation_times(each) for each in (series, series**2)])
