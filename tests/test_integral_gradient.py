"""`jax.grad` of `log_normalizer` in `args`. All cases share one program."""

import math

import jax
import jax.numpy as jnp
import pytest

from jaxino import InputError, log_normalizer
from jaxino.diagnostics.inspection import DEFAULT_ESS


def compute_potential(x, rate, edge, limit):
    return jnp.where(x >= edge, rate * x, jnp.inf)


def is_below(x, rate, edge, limit):
    return x <= limit


def integrate_exponential(rate, edge, limit=100.0):
    options = {"domain": is_below, "args": (rate, edge, limit), "progress": False}
    return log_normalizer(jax.random.key(0), compute_potential, 2.0, **options).value


def test_the_gradient_is_minus_the_mean_gradient_of_the_potential():
    value, gradient = jax.value_and_grad(integrate_exponential)(2.0, 1.0)
    assert abs(value - (-2 - math.log(2))) < 4 * 0.05
    assert abs(gradient + 1.5) < 4 * 0.5 / math.sqrt(DEFAULT_ESS)


def test_a_domain_that_depends_on_the_args_is_refused():
    with pytest.raises(InputError, match="the domain depends on them"):
        jax.grad(integrate_exponential, 2)(2.0, 1.0, 100.0)


@pytest.mark.parametrize("edge", [0.0, 1e-3, 1.0])
def test_a_support_that_depends_on_the_args_is_refused(edge):
    with pytest.raises(InputError, match="the set on which V is finite depends on them"):
        jax.grad(integrate_exponential, 1)(2.0, edge)


@pytest.mark.parametrize("transform", [jax.jit, jax.hessian, lambda f: jax.jit(jax.grad(f))])
def test_other_transformations_are_refused(transform):
    with pytest.raises(InputError, match="only a first derivative in args"):
        transform(integrate_exponential)(2.0, 1.0)
