"""Gaussians with one common factor, whose box probabilities and draws come from quadrature."""

from typing import NamedTuple

import numpy as np
from scipy import special, stats

# These programs run for a moment each, so compiling them is most of the time.
QUICK_COMPILATION = {"xla_backend_optimization_level": 0}


class FactorBox(NamedTuple):
    """x = loadings * f + noise has mean zero and unit variances."""

    loadings: np.ndarray
    lower: np.ndarray
    upper: np.ndarray

    @classmethod
    def build(cls, loadings, lower=-np.inf, upper=np.inf):
        return cls(*np.array(np.broadcast_arrays(loadings, lower, upper), float))

    @property
    def covariance(self):
        return np.outer(self.loadings, self.loadings) + np.diag(1 - self.loadings**2)

    def _standardize_bounds(self, factors):
        means, sd = np.outer(factors, self.loadings), np.sqrt(1 - self.loadings**2)
        return (self.lower - means) / sd, (self.upper - means) / sd, means, sd

    def _tabulate_factor(self):
        """Return a grid over the factor's posterior, and the log mass of each cell."""
        ends = -150, 150
        for _ in range(2):
            grid, spacing = np.linspace(*ends, 30_001, retstep=True)
            low, high, *_ = self._standardize_bounds(grid)
            near, far = (special.log_ndtr(-np.maximum(*a)) for a in ((low, -high), (high, -low)))
            with np.errstate(divide="ignore"):
                log_masses = (near + np.log(-np.expm1(far - near))).sum(1)
            log_masses += stats.norm.logpdf(grid) + np.log(spacing)
            ends = grid[log_masses > log_masses.max() - 25][[0, -1]] + [-spacing, spacing]
        return grid, log_masses

    def compute_log_probability(self):
        return special.logsumexp(self._tabulate_factor()[1])

    def draw_points(self, count, seed):
        rng, (grid, log_masses) = np.random.default_rng(seed), self._tabulate_factor()
        factors = rng.choice(grid, count, p=special.softmax(log_masses))
        low, high, means, sd = self._standardize_bounds(factors)
        signs = np.where(low > -high, -1, 1)
        start, end = special.log_ndtr(np.sort([signs * low, signs * high], 0))
        uniforms = rng.uniform(size=low.shape)
        log_cdf = np.logaddexp(start + np.log1p(-uniforms), end + np.log(uniforms))
        return means + sd * signs * special.ndtri_exp(log_cdf)


def compute_moment_scores(points, expected):
    """Compare the first, second and cross moments of two independent samples."""
    centre, scale = expected.mean(0), expected.std(0)

    def compute_features(sample):
        standard = (np.asarray(sample, float) - centre) / scale
        return np.hstack([standard, standard**2, standard * np.roll(standard, 1, 1)])

    return stats.ttest_ind(compute_features(points), compute_features(expected)).statistic
