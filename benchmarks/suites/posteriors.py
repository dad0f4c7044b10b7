"""Ordinary posteriors, most of which are not logconcave, with default settings."""

from functools import partial

import jax
import numpy as np

import jaxino
from benchmarks.report import log_message, print_table

KEY_COUNT = 10


def summarize_chains(values):
    """Return the mean of an array of shape (chain, draw, ...), and its standard error."""
    means = values.mean(1, dtype=float)
    return means.mean(0), means.std(0, ddof=1) / len(means) ** 0.5


def run_mcmc(mcmc, key):
    mcmc.run(key)
    sites = mcmc.get_samples(group_by_chain=True)
    return np.concatenate([sites[name] for name in sorted(sites)], -1)


def check_posterior(build_posterior, directory):
    from numpyro.infer import MCMC, NUTS

    posterior, options = build_posterior(directory), {"progress_bar": False}
    if (reference := posterior.reference) is None:
        nuts = MCMC(NUTS(posterior.model), num_warmup=1000, num_samples=20_000, **options)
        batches = run_mcmc(nuts, jax.random.key(0)).reshape(200, -1, posterior.dimension)
        reference = summarize_chains(batches)
    options |= {"num_warmup": 0, "num_samples": 20, "chain_method": "vectorized"}
    mcmc = MCMC(jaxino.numpyro.InAndOut(posterior.model), num_chains=512, **options)

    def sample_function(index):
        generator, size = np.random.default_rng(index), posterior.scale_count
        x0 = generator.normal(size=posterior.dimension) * 10.0 ** (index % 3)
        x0[len(x0) - size :] = 10 ** generator.uniform(-2, 2, size)
        return jaxino.sample(jax.random.key(index), posterior.V, x0, progress=False).draws

    cells = {"d": posterior.dimension}
    forms = {"Function": sample_function, "NumPyro": lambda i: run_mcmc(mcmc, jax.random.key(i))}
    for form, draw in forms.items():
        scores = []
        for index in range(KEY_COUNT):
            try:
                mean, error = summarize_chains(posterior.transform(draw(index)))
            except jaxino.JaxinoError as failure:
                log_message(f"{form}, key {index}: {failure}")
                continue
            scores.append(np.abs((mean - reference[0]) / np.hypot(error, reference[1])).max())
        cells[f"{form}: sampled"] = len(scores)
        if scores:
            cells[f"{form}: largest z"] = float(max(scores))
    return cells


def run_suite(options):
    from benchmarks.posteriors import POSTERIORS

    if options.posteriors is None:
        print("\nSkipped: the posteriors suite requires --posteriors.")
        return
    measures = "sampled", "largest z"
    print_table(
        options,
        "Posteriors",
        f"Of {KEY_COUNT} keys, how many sampled without an error; and the largest difference "
        "between a mean and its reference, in combined standard errors. A function starts with "
        "coefficients of size 1 to 100 and scales from 0.01 to 100.",
        [
            "Model",
            "d",
            *(f"{form}: {each}" for form in ("Function", "NumPyro") for each in measures),
        ],
        {
            name: partial(check_posterior, each, options.posteriors)
            for name, each in POSTERIORS.items()
        },
    )
