"""Tune and time a peer, with a whitening and initial positions fitted to jaxino's draws."""

import time
from dataclasses import dataclass
from functools import partial

import jax
import jax.numpy as jnp
import numpy as np

from benchmarks.ess import CONSTANT_TOLERANCE
from benchmarks.measure import (
    DRAWS_PER_ESS,
    MAX_SECONDS,
    MAX_STORED_VALUES,
    MIN_ESS_PER_CHAIN,
    Measurement,
    format_hyperparameters,
    measure_peer,
    search_hyperparameters,
)
from benchmarks.peers import CHUNK_LENGTH
from benchmarks.report import log_message

INITIAL_POSITION_COUNT = 8192
PILOT_SECONDS, CHUNK_SECONDS = 0.02, 0.5
CANDIDATE_COUNT, CANDIDATE_SECONDS = 4, 0.2
# Another batch size is tried only if the pilot run predicts MIN_ESS_PER_CHAIN within this time.
BATCH_SECONDS = 1.5


@dataclass(frozen=True)
class Whitening:
    """The transform x = mean + factor z, and initial values of z. A diagonal factor is a vector."""

    mean: np.ndarray
    factor: np.ndarray
    initial_positions: np.ndarray

    @classmethod
    def from_draws(cls, draws):
        points = draws[:, :: max(draws[..., 0].size // 100_000, 1)].astype(np.float64)
        points = np.random.default_rng(0).permutation(points.reshape(-1, draws.shape[-1]))
        mean, covariance = points.mean(axis=0), np.cov(points.T)
        variances, eigenvectors = np.linalg.eigh(covariance)
        is_nonconstant = variances > CONSTANT_TOLERANCE * variances[-1]
        offsets = points[:INITIAL_POSITION_COUNT] - mean
        if not is_nonconstant.all():
            factor = eigenvectors[:, is_nonconstant] * np.sqrt(variances[is_nonconstant])
        elif np.linalg.cond(np.corrcoef(points.T)) < 1.5:
            # With weak correlations, a dense factor adds a matrix product without faster mixing.
            sd = points.std(axis=0)
            return cls(mean, sd, offsets / sd)
        else:
            factor = np.linalg.cholesky(covariance)
        return cls(mean, factor, offsets @ np.linalg.pinv(factor).T)

    def unwhiten(self, z):
        factor = self.factor.astype(z.dtype)
        return self.mean.astype(z.dtype) + (z * factor if factor.ndim == 1 else z @ factor.T)

    def whiten_log_density(self, log_density):
        """Return the log density of z, and the initial positions at which it is finite."""
        initial_positions = jnp.asarray(self.initial_positions)
        log_densities = np.asarray(
            jax.jit(jax.vmap(lambda z: log_density(self.unwhiten(z))))(initial_positions)
        )
        is_inside = np.isfinite(log_densities)
        # Shift the log density to about zero, where float32 resolves the slice level. Otherwise
        # the shrinkage loop of a slice sampler may not terminate.
        median_log_density = float(np.median(log_densities[is_inside]))

        def compute_whitened_log_density(z):
            shifted = log_density(self.unwhiten(z)) - median_log_density
            return jnp.where(jnp.isnan(shifted), -jnp.inf, shifted)

        return compute_whitened_log_density, np.asarray(initial_positions)[is_inside]


def sample_for_duration(sample_chunk, hyperparameters, thinning, seconds):
    """Return draws of shape (chain, draw, coordinate), and the seconds spent in `sample_chunk`."""
    chunks, elapsed, value_count = [], 0.0, 0
    while elapsed < seconds and value_count < MAX_STORED_VALUES:
        start = time.perf_counter()
        chunk = sample_chunk(hyperparameters, thinning)
        elapsed += time.perf_counter() - start
        chunks.append(np.asarray(chunk))
        value_count += chunk.size
    return np.concatenate(chunks).swapaxes(0, 1), elapsed


def run_pilot(sample_chunk, hyperparameters):
    """Estimate (ESS per second, thinning) from the mean squared jump distance (MSJD) of one step.

    The ESS is biased high, but has low variance even if the run is much shorter than the mixing
    time.
    """
    draws, seconds = sample_for_duration(sample_chunk, hyperparameters, 1, PILOT_SECONDS)
    subset = draws[:256]
    relative_msjd = min(
        np.mean(np.diff(f, axis=1) ** 2) / (2 * f.var()) for f in (subset, subset**2)
    )
    autocorrelation_time = max(2 / max(float(relative_msjd), 1e-9) - 1, 1)
    # A chunk cannot be interrupted, so limit its duration to CHUNK_SECONDS.
    max_thinning = CHUNK_SECONDS / seconds * draws.shape[1] / CHUNK_LENGTH
    thinning = max(int(min(autocorrelation_time / DRAWS_PER_ESS, max_thinning)), 1)
    return draws[..., 0].size / autocorrelation_time / seconds, thinning


def measure_tuned_peer(name, peer, log_density, whitening, transform=None):
    """Measure `peer` in steady state, with its best hyperparameters and batch size."""
    return tune_and_measure_peer(name, peer, log_density, whitening, transform)[0]


def tune_and_measure_peer(name, peer, log_density, whitening, transform=None, timeout=MAX_SECONDS):
    """Return the best measurement of `peer`, its hyperparameters, and its thinning.

    `transform` maps draws of `log_density` to the original coordinates, if those differ.
    """
    whitened_log_density, initial_positions = whitening.whiten_log_density(log_density)

    def start_chains(chain_count):
        positions = np.resize(initial_positions, (chain_count, initial_positions.shape[1]))
        sample_chunk = peer.start_chains(whitened_log_density, jnp.asarray(positions))
        sample_chunk(peer.hyperparameters, 1)
        return sample_chunk

    def extend_chains(sample_chunk, hyperparameters, thinning, seconds):
        draws, elapsed = sample_for_duration(sample_chunk, hyperparameters, thinning, seconds)
        draws = whitening.unwhiten(draws)
        return transform(draws) if transform else draws, elapsed

    def measure_candidate(hyperparameters):
        thinning = run_pilot(sample_chunk, hyperparameters)[1]
        draws, seconds = extend_chains(sample_chunk, hyperparameters, thinning, CANDIDATE_SECONDS)
        return Measurement.from_draws(draws, seconds).ess_per_second

    first_count, *other_counts = peer.chain_counts
    sample_chunk = start_chains(first_count)
    ranking = search_hyperparameters(
        lambda hyperparameters: run_pilot(sample_chunk, hyperparameters)[0], peer.hyperparameters
    )
    pilot_rate, hyperparameters = ranking[0]
    if pilot_rate * CANDIDATE_SECONDS > MIN_ESS_PER_CHAIN * first_count:
        # Short runs suffice for the full ESS estimator, which also detects slow mixing in tails.
        candidates = [candidate for _, candidate in ranking[:CANDIDATE_COUNT]]
        hyperparameters = max(candidates, key=measure_candidate)
    batches = [sample_chunk] + [
        start_chains(chain_count)
        for chain_count in other_counts
        if MIN_ESS_PER_CHAIN * chain_count < pilot_rate * BATCH_SECONDS
    ]
    if len(batches) > 1:
        sample_chunk = max(
            batches, key=lambda batch: max(run_pilot(batch, hyperparameters)[0] for _ in range(2))
        )
    thinning = run_pilot(sample_chunk, hyperparameters)[1]
    run = measure_peer(
        partial(extend_chains, sample_chunk, hyperparameters, thinning), timeout=timeout
    )
    description = format_hyperparameters(hyperparameters)
    log_message(f"{name}, {peer.name}: {run.format_summary()}; {description}")
    return run, hyperparameters, thinning
