"""The target densities of the benchmarks."""

from collections.abc import Callable
from dataclasses import dataclass

import jax.numpy as jnp
import numpy as np
from sklearn import datasets

from benchmarks.problems import build_rotation


@dataclass(frozen=True)
class Target:
    """The density exp(-V) on the set where `contains` is true. Either function may be None."""

    name: str
    V: Callable | None
    contains: Callable | None
    x0: np.ndarray
    has_gradient: bool = False
    mean: np.ndarray | None = None
    variance: np.ndarray | None = None

    def compute_log_density(self, x):
        log_density = 0.0 if self.V is None else -self.V(x)
        return (
            log_density
            if self.contains is None
            else jnp.where(self.contains(x), log_density, -jnp.inf)
        )


def standardise_columns(values):
    return (values - values.mean(axis=0)) / values.std(axis=0)


def build_exact_moments(dimension, mean, variance):
    """Build the `mean` and `variance` of a `Target` whose coordinates have equal moments."""
    return {"mean": np.full(dimension, mean), "variance": np.full(dimension, variance)}


def build_logistic_regression():
    """Model malignancy in the breast cancer data: an intercept, 30 slopes and N(0, 1) priors."""
    features, benign = datasets.load_breast_cancer(return_X_y=True)
    design = np.column_stack([np.ones(len(features)), standardise_columns(features)])
    signed_design = design * np.where(benign, 1.0, -1.0)[:, None]

    def V(x):
        return jnp.logaddexp(0.0, jnp.dot(signed_design, x)).sum() + 0.5 * jnp.sum(x**2)

    return Target("logistic regression", V, None, np.zeros(31), has_gradient=True)


def build_median_regression():
    """Model the diabetes data with Laplace errors and a Laplace prior, which makes V nonsmooth."""
    features, response = map(standardise_columns, datasets.load_diabetes(return_X_y=True))

    def V(x):
        return jnp.abs(response - jnp.dot(features, x)).sum() + jnp.abs(x).sum()

    return Target("median regression", V, None, np.zeros(10), has_gradient=True)


def build_product_laplace(dimension=50):
    def V(x):
        return jnp.abs(x).sum()

    exact_moments = build_exact_moments(dimension, 0.0, 2.0)
    return Target(
        "product Laplace", V, None, np.zeros(dimension), has_gradient=True, **exact_moments
    )


def build_product_exponential(dimension=20):
    def V(x):
        return jnp.where(jnp.all(x >= 0), x.sum(), jnp.inf)

    exact_moments = build_exact_moments(dimension, 1.0, 1.0)
    return Target("product exponential", V, None, np.ones(dimension), **exact_moments)


def build_simplex(dimension=20):
    def contains(x):
        return jnp.all(x >= 0) & (x.sum() <= 1)

    mean = 1 / (dimension + 1)
    exact_moments = build_exact_moments(dimension, mean, mean**2 * dimension / (dimension + 2))
    return Target("simplex", None, contains, np.full(dimension, mean), **exact_moments)


def build_rotated_cube(dimension=20):
    rotation_matrix = build_rotation(dimension)

    def contains(x):
        return jnp.all(jnp.abs(jnp.dot(rotation_matrix, x)) <= 1)

    exact_moments = build_exact_moments(dimension, 0.0, 1 / 3)
    return Target("rotated cube", None, contains, np.zeros(dimension), **exact_moments)


def build_l1_ball(dimension=20):
    def contains(x):
        return jnp.abs(x).sum() <= 1

    exact_moments = build_exact_moments(dimension, 0.0, 2 / ((dimension + 1) * (dimension + 2)))
    return Target("l1 ball", None, contains, np.zeros(dimension), **exact_moments)


def build_support_vector_machine():
    """Classify one cultivar of the wine data against the others, with the hinge loss."""
    features, cultivar = datasets.load_wine(return_X_y=True)
    design = np.column_stack([np.ones(len(features)), standardise_columns(features)])
    signed_design = design * np.where(cultivar == 1, 1.0, -1.0)[:, None]

    def V(x):
        return 2 * jnp.maximum(1 - jnp.dot(signed_design, x), 0).sum() + 0.5 * jnp.sum(x**2)

    return Target("support vector machine", V, None, np.zeros(14), has_gradient=True)


def build_total_variation(dimension=40):
    """Model a noisy step function, with a Laplace prior on its first differences."""
    signal = np.repeat([0.0, 2.0, -1.0, 1.0], dimension // 4)
    data = signal + np.random.default_rng(0).normal(0, 0.5, dimension)

    def V(x):
        return 2 * jnp.sum((x - data) ** 2) + 4 * jnp.abs(jnp.diff(x)).sum()

    return Target("total variation denoising", V, None, data, has_gradient=True)


def build_second_order_cone(dimension=15):
    """Build the density exp(-x[0]) on the cone |x[1:]| <= x[0]."""

    def contains(x):
        return jnp.linalg.norm(x[1:]) <= x[0]

    return Target("second-order cone", lambda x: x[0], contains, np.eye(dimension)[0])


TARGETS = [
    build_logistic_regression(),
    build_median_regression(),
    build_product_laplace(),
    build_product_exponential(),
    build_simplex(),
    build_rotated_cube(),
    build_l1_ball(),
    build_support_vector_machine(),
    build_total_variation(),
    build_second_order_cone(),
]
