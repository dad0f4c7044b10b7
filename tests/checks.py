"""Statistical checks shared by the tests."""

from contextlib import contextmanager

import jax
import numpy as np

import jaxino


def sample(*arguments, seed=0, **keywords):
    return jaxino.sample(jax.random.key(seed), *arguments, progress=False, **keywords)


def compute_z_scores(values, expected):
    """Return the error of the mean of `values`, shaped (chain, draw, ...), in standard errors."""
    means = np.asarray(values).mean(1, dtype=np.float64)
    return (means.mean(0) - expected) / means.std(0, ddof=1) * np.sqrt(len(means))


def assert_mean(values, expected):
    scores = compute_z_scores(values, expected)
    assert np.max(np.abs(scores)) < 4, scores


def assert_moments(draws, mean, variance):
    assert_mean(draws, mean)
    assert_mean((draws - np.asarray(mean, np.float64)) ** 2, variance)


def build_rotation(dimension, seed=0):
    return np.linalg.qr(np.random.default_rng(seed).normal(size=(dimension, dimension)))[0]


@contextmanager
def record_compilations():
    names = []

    def record_event(event, *_, fun_name=None, **__):
        if event.endswith("backend_compile_duration"):
            names.append(fun_name)

    jax.monitoring.register_event_duration_secs_listener(record_event)
    try:
        yield names
    finally:
        jax.monitoring.unregister_event_duration_listener(record_event)
