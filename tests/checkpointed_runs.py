"""A small problem for the tests of checkpoints, and the injection of failures into its runs."""

from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np

from jaxino import Polytope
from tests.checks import sample

RELEASED = Path(__file__).parent / "data"
KEY, X0 = jax.random.key(0), np.zeros(2)
TRIANGLE = Polytope(A_eq=[[1, 1, 1]], b_eq=[1], bounds=(0, None))


def build_potential(slope=0.0, edge=3.5):
    """Return a Gaussian with a penalty below -edge. All of these share one compiled program."""
    constants = np.array([slope, edge, 0], np.float32)

    def potential(x, precision):
        slope, edge, gap = jnp.asarray(constants)
        penalty = slope * jnp.maximum(-x[0] - edge, 0)
        return precision * (x @ x) / 2 + penalty - gap * jnp.abs(x[1])

    return potential


V = build_potential()


def run_sample(potential=V, **keywords):
    return sample(potential, X0, args=(1.0,), chains=64, **{"ess": 100} | keywords)


def count_stored_draws(path):
    with np.load(path) as file:
        return sum(file[name].shape[1] for name in file if name.endswith(".draws"))


def build_raiser(error):
    def raise_error(*_, **__):
        raise error

    return raise_error


def run_action_at_call(monkeypatch, owner, name, call_number, action):
    original, calls = getattr(owner, name), []

    def count_call(*arguments, **keywords):
        calls.append(None)
        if len(calls) == call_number:
            action()
        return original(*arguments, **keywords)

    monkeypatch.setattr(owner, name, count_call)
