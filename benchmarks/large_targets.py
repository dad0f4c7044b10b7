"""Large or costly logconcave targets. Each builder returns a `LargeTarget`."""

from collections.abc import Callable
from functools import partial
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from scipy import signal


class LargeTarget(NamedTuple):
    V: Callable
    dimension: int
    is_nonnegative: bool = False

    @property
    def x0(self):
        return np.full(self.dimension, 0.1 * self.is_nonnegative)


def draw_design(generator, shape, correlation):
    """Return rows that are stationary AR(1) series with unit variance."""
    noise = generator.normal(size=shape)
    noise[:, 1:] *= (1 - correlation**2) ** 0.5
    return signal.lfilter([1], [1, -correlation], noise)


def build_logistic(row_count, dimension):
    generator = np.random.default_rng(0)
    design = draw_design(generator, (row_count, dimension), 0.8)
    logits = design @ generator.normal(size=dimension) * 1.5 / dimension**0.5
    signs = np.where(generator.random(row_count) < 1 / (1 + np.exp(-logits)), -1, 1)
    signed_design = jnp.asarray(design * signs[:, None])
    return LargeTarget(lambda x: jax.nn.softplus(signed_design @ x).sum() + x @ x / 2, dimension)


def build_robust_regression(row_count=1000, dimension=500):
    generator = np.random.default_rng(4)
    design = draw_design(generator, (row_count, dimension), 0.5)
    slopes = abs(generator.normal(size=dimension)) * (generator.random(dimension) < 0.2)
    response = design @ slopes + generator.normal(size=row_count)
    design, response = jnp.asarray(design), jnp.asarray(response)

    def V(x):
        return jnp.sqrt(1 + (response - design @ x) ** 2).sum() + x.sum()

    return LargeTarget(V, dimension, is_nonnegative=True)


def build_lasso(row_count=300, dimension=1000):
    generator = np.random.default_rng(2)
    design = draw_design(generator, (row_count, dimension), 0.5)
    slopes = generator.normal(size=dimension) * (generator.random(dimension) < 0.03)
    response = design @ slopes + generator.normal(size=row_count)
    design, response = jnp.asarray(design), jnp.asarray(response)

    def V(x):
        return jnp.sum((response - design @ x) ** 2) / 2 + 20 * jnp.abs(x).sum()

    return LargeTarget(V, dimension)


def build_product_laplace(dimension=1000):
    scales = jnp.asarray(np.logspace(-1, 1, dimension))
    return LargeTarget(lambda x: jnp.abs(x / scales).sum(), dimension)


def build_cox_process(side=32, variance=1.91):
    generator, dimension = np.random.default_rng(1), side**2
    cells = np.indices((side, side)).reshape(2, -1).T
    covariance = variance * np.exp(-np.linalg.norm(cells[:, None] - cells, axis=-1) * 8 / side)
    offset = np.log(2000 / dimension) - variance / 2
    field = np.linalg.cholesky(covariance) @ generator.normal(size=dimension)
    counts = jnp.asarray(generator.poisson(np.exp(offset + field)), float)
    precision = jnp.asarray(np.linalg.inv(covariance))

    def V(x):
        return x @ (precision @ x) / 2 + jnp.sum(jnp.exp(x + offset) - counts * x)

    return LargeTarget(V, dimension)


def blur_image(image):
    for axis in (0, 1):
        image = (jnp.roll(image, 1, axis) + 2 * image + jnp.roll(image, -1, axis)) / 4
    return image


def build_deblurring(side=64, is_nonnegative=False):
    row, column = np.meshgrid(*[np.linspace(-1, 1, side)] * 2, indexing="ij")
    image = (row**2 + column**2 < 0.4) + 0.5 * (abs(row - 0.3) + abs(column) < 0.4)
    observed = blur_image(image) + 0.1 * np.random.default_rng(3).normal(size=image.shape)

    def V(x):
        image = x.reshape(side, side)
        variation = sum(jnp.abs(jnp.diff(image, axis=axis)).sum() for axis in (0, 1))
        return 50 * jnp.sum((observed - blur_image(image)) ** 2) + 8 * variation

    return LargeTarget(V, side**2, is_nonnegative)


def build_softmax_regression():
    """Classify the 1,797 images of the digits data, with N(0, 1) priors."""
    from sklearn.datasets import load_digits

    pixels, digits = load_digits(return_X_y=True)
    design = jnp.asarray(np.column_stack([np.ones(len(pixels)), pixels / 16]))
    indicators = jnp.asarray(np.eye(10)[digits])

    def V(x):
        logits = design @ x.reshape(-1, 10)
        return jnp.sum(jax.nn.logsumexp(logits, 1) - (indicators * logits).sum(1)) + x @ x / 2

    return LargeTarget(V, 650)


def build_quantile_regression(row_count=10_000, dimension=100, level=0.8):
    generator = np.random.default_rng(5)
    design = draw_design(generator, (row_count, dimension), 0.6)
    response = design @ generator.normal(size=dimension) + generator.standard_t(4, row_count)
    design, response = jnp.asarray(design), jnp.asarray(response)

    def V(x):
        residuals = response - design @ x
        return jnp.maximum(level * residuals, (level - 1) * residuals).sum() + x @ x / 200

    return LargeTarget(V, dimension)


def build_stochastic_volatility(length=3000, persistence=0.95, noise=0.25):
    """The log variances of a series of returns, which follow an AR(1) process."""
    generator, stationary_sd = np.random.default_rng(6), noise / (1 - persistence**2) ** 0.5
    log_variances = stationary_sd * draw_design(generator, (1, length), persistence)[0]
    squares = jnp.asarray(np.exp(log_variances) * generator.normal(size=length) ** 2)

    def V(x):
        innovations = (x[1:] - persistence * x[:-1]) / noise
        prior = (x[0] / stationary_sd) ** 2 + innovations @ innovations
        return (prior + jnp.sum(x + squares * jnp.exp(-x))) / 2

    return LargeTarget(V, length)


def build_poisson_regression(row_count=8000, dimension=300):
    generator = np.random.default_rng(7)
    design = draw_design(generator, (row_count, dimension), 0.7)
    counts = generator.poisson(np.exp(design @ generator.normal(size=dimension) / dimension**0.5))
    design, counts = jnp.asarray(design), jnp.asarray(counts, float)

    def V(x):
        log_rates = design @ x
        return jnp.sum(jnp.exp(log_rates) - counts * log_rates) + x @ x / 2

    return LargeTarget(V, dimension)


def build_rasch_model(person_count=2000, item_count=60):
    """The abilities of persons and the difficulties of items, with N(0, 1) priors."""
    generator = np.random.default_rng(8)
    logits = generator.normal(size=(person_count, 1)) - generator.normal(size=item_count)
    signs = jnp.asarray(np.where(generator.logistic(size=logits.shape) < logits, -1.0, 1.0))

    def V(x):
        return (
            jax.nn.softplus(signs * (x[:person_count, None] - x[person_count:])).sum() + x @ x / 2
        )

    return LargeTarget(V, person_count + item_count)


def build_spectrum_unfolding(dimension=800):
    """Intensities, from Poisson counts of their convolution with an exponential response."""
    generator, lags = np.random.default_rng(9), np.subtract.outer(*[np.arange(dimension)] * 2)
    response = np.exp(-abs(lags) / 1.5) * (abs(lags) < 20)
    intensities = generator.exponential(20, dimension) * (generator.random(dimension) < 0.3)
    counts = jnp.asarray(generator.poisson(response @ intensities + 1), float)
    response = jnp.asarray(response)

    def V(x):
        rates = response @ x + 1
        return jnp.sum(rates - counts * jnp.log(rates)) + x.sum() / 6

    return LargeTarget(V, dimension, is_nonnegative=True)


LARGE_TARGETS = {
    "logistic, 50,000 rows": partial(build_logistic, 50_000, 50),
    "logistic, 2,000 rows": partial(build_logistic, 2000, 500),
    "robust regression, x >= 0": build_robust_regression,
    "lasso": build_lasso,
    "product Laplace": build_product_laplace,
    "Cox process": build_cox_process,
    "total variation deblurring": build_deblurring,
    "softmax regression": build_softmax_regression,
    "quantile regression": build_quantile_regression,
    "stochastic volatility": build_stochastic_volatility,
    "Poisson regression": build_poisson_regression,
    "Rasch model": build_rasch_model,
    "spectrum unfolding, x >= 0": build_spectrum_unfolding,
}
