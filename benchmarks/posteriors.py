"""Eleven models from posteriordb, each as a NumPyro model and as a hand-written V.

A position is one vector, in which a scale is the last entry unless stated otherwise.
"""

from collections.abc import Callable
from typing import NamedTuple

import jax.numpy as jnp
import numpy as np
import numpyro
import numpyro.distributions as dist

REGRESSIONS = {
    "arK": "arK-arK",
    "earnings": "earnings-earn_height",
    "kidiq": "kidiq-kidscore_momiq",
    "kilpisjarvi": "kilpisjarvi_mod-kilpisjarvi",
    "logmesquite": "mesquite-logmesquite",
    "mesquite": "mesquite-mesquite",
    "nes": "nes2000-nes",
    "sblrc": "sblrc-blr",
}


class Posterior(NamedTuple):
    """`model` has the sites "beta" and, if `scale_count` > 0, "scales", which V takes joined.

    `transform` maps that vector to the quantities of `reference`: their means and standard errors.
    """

    model: Callable
    V: Callable
    dimension: int
    scale_count: int
    reference: tuple | None = None
    transform: Callable = np.asarray


def read_reference(data):
    return data["ref_mean"], data["ref_sd"] / np.sqrt(data["ref_draws"])


def compute_normal_potential(value, mean, sd):
    return jnp.sum(((value - mean) / sd) ** 2 / 2 + jnp.log(sd))


def build_regression(name, directory):
    data = dict(np.load(directory / f"{REGRESSIONS[name]}.npz"))
    design, response, count = data["X"], data["y"], data["X"].shape[1]
    prior = (0.0, 10.0) if name in ("arK", "sblrc") else None
    prior = (data["prior_mean"], data["prior_sd"]) if name == "kilpisjarvi" else prior
    cauchy = dist.HalfCauchy(2.5)
    scale_prior = {"arK": cauchy, "kidiq": cauchy, "sblrc": dist.HalfNormal(10.0)}.get(name)

    def model():
        flat = dist.ImproperUniform(dist.constraints.real, (), ())
        beta = numpyro.sample("beta", (dist.Normal(*prior) if prior else flat).expand([count]))
        positive = dist.ImproperUniform(dist.constraints.positive, (), ())
        sigma = numpyro.sample("scales", (scale_prior or positive).expand([1]))
        numpyro.sample("y", dist.Normal(jnp.dot(design, beta), sigma), obs=response)

    def V(x):
        beta, sigma = x[:-1], x[-1]
        value = compute_normal_potential(response, jnp.dot(design, beta), sigma)
        value += compute_normal_potential(beta, *prior) if prior else 0
        if scale_prior is cauchy:
            return value + jnp.log1p((sigma / 2.5) ** 2)
        return value + (sigma**2 / 200 if scale_prior else 0)

    return Posterior(model, V, count + 1, 1, read_reference(data))


def build_eight_schools(directory):
    """Non-centred: eight standardised effects, their mean, and their scale."""
    data = dict(np.load(directory / "eight_schools-eight_schools_noncentered.npz"))
    prior_sd = np.r_[np.ones(8), 5]

    def model():
        beta = numpyro.sample("beta", dist.Normal(0, prior_sd))
        tau = numpyro.sample("scales", dist.HalfCauchy(5).expand([1]))
        numpyro.sample("y", dist.Normal(beta[8] + tau * beta[:8], data["sigma"]), obs=data["y"])

    def V(x):
        value = compute_normal_potential(data["y"], x[8] + x[9] * x[:8], data["sigma"])
        value += compute_normal_potential(x[:9], 0, prior_sd) + jnp.log1p((x[9] / 5) ** 2)
        return jnp.where(x[9] > 0, value, jnp.inf)

    def transform(x):
        return np.concatenate([x[..., 8:9] + x[..., 9:] * x[..., :8], x[..., 8:]], -1)

    return Posterior(model, V, 10, 1, read_reference(data), transform)


def build_wells(directory):
    """A logistic regression on the raw covariates, with flat priors."""
    data = np.load(directory / "wells.npz")
    columns = [data[name] for name in ("dist", "arsenic", "educ", "assoc")]
    design, switched = np.column_stack([np.ones(len(columns[0])), *columns]), data["switched"]

    def model():
        beta = numpyro.sample("beta", dist.ImproperUniform(dist.constraints.real, (), (5,)))
        numpyro.sample("y", dist.Bernoulli(logits=jnp.dot(design, beta)), obs=switched.astype(int))

    def V(x):
        return jnp.logaddexp(0, (1 - 2 * switched) * jnp.dot(design, x)).sum()

    return Posterior(model, V, 5, 0)


def build_radon(directory):
    """Non-centred county intercepts, three coefficients, and the two scales."""
    data = dict(np.load(directory / "radon_mn.npz"))
    county, count = data["county_idx"].astype(int) - 1, int(data["J"])
    design = np.column_stack([np.ones(len(county)), data["floor_measure"], data["log_uppm"]])
    prior_sd = np.r_[np.ones(count), 10, 10, 10]

    def predict_radon(beta, scales):
        return scales[0] * beta[county] + jnp.dot(design, beta[count:])

    def model():
        beta = numpyro.sample("beta", dist.Normal(0, prior_sd))
        scales = numpyro.sample("scales", dist.HalfNormal(1).expand([2]))
        mean = predict_radon(beta, scales)
        numpyro.sample("y", dist.Normal(mean, scales[1]), obs=data["log_radon"])

    def V(x):
        beta, scales = x[:-2], x[-2:]
        value = compute_normal_potential(data["log_radon"], predict_radon(beta, scales), scales[1])
        value += compute_normal_potential(beta, 0, prior_sd) + scales @ scales / 2
        return jnp.where(scales[0] > 0, value, jnp.inf)

    return Posterior(model, V, count + 5, 2)


POSTERIORS = {name: lambda path, name=name: build_regression(name, path) for name in REGRESSIONS}
POSTERIORS |= {"eight schools": build_eight_schools, "wells": build_wells, "radon": build_radon}
