"""What `sample` and `warm_up` copy between the host and the device."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jaxino
from jaxino.backends import local, sizing
from jaxino.inference import sampling
from tests.checks import sample

DIMENSION = 3


def compute_laplace_potential(x):
    return jnp.abs(x).sum()


def count_bytes(tree, kind):
    return sum(leaf.nbytes for leaf in jax.tree.leaves(tree) if isinstance(leaf, kind))


class Transfers:
    """The bytes of each transfer. On an accelerator, JAX also rejects any implicit fetch."""

    def __init__(self, monkeypatch):
        self.fetched, self.uploaded, self.final, self.host_arguments = [], [], None, []
        get, put = jax.device_get, jax.device_put
        run, build_result = local._run, sampling._SamplingLoop._build_result

        def record_get(tree):
            fetched = self.fetched if self.final is None else self.final
            fetched.append(count_bytes(tree, jax.Array))
            return get(tree)

        def record_put(tree, *arguments):
            self.uploaded.append(count_bytes(tree, np.ndarray))
            return put(tree, *arguments)

        def record_run(*arguments, **keywords):
            self.host_arguments.append(count_bytes(arguments, np.ndarray))
            return run(*arguments, **keywords)

        def record_build_result(*arguments, **keywords):
            self.final = []
            return build_result(*arguments, **keywords)

        record_run.lower = run.lower
        monkeypatch.setattr(jax, "device_get", record_get)
        monkeypatch.setattr(jax, "device_put", record_put)
        monkeypatch.setattr(local, "_run", record_run)
        monkeypatch.setattr(sampling._SamplingLoop, "_build_result", record_build_result)


def record_transfers(*arguments, **keywords):
    with pytest.MonkeyPatch.context() as patch, jax.transfer_guard_device_to_host("disallow"):
        transfers = Transfers(patch)
        return sample(*arguments, **keywords), transfers


def test_fetches_before_the_final_draws_do_not_grow_with_the_chains():
    runs = [
        record_transfers(compute_laplace_potential, np.zeros(DIMENSION), chains=n)
        for n in (512, 2048, 16_384)
    ]
    # The number of iterations and stages is random, so compare the sizes of the fetches, and bound
    # the growth of their total by much less than one float for each chain.
    assert len({frozenset(transfers.fetched) for _, transfers in runs}) == 1
    result, transfers = runs[-1]
    assert sum(transfers.fetched) - sum(runs[0][1].fetched) < 16_384 * 4 / 8
    assert sum(transfers.uploaded) < 1000
    assert max(transfers.host_arguments) == 16  # the key
    assert sum(transfers.final) >= result.draws.nbytes


def test_the_chains_of_a_sampler_are_uploaded_once():
    sampler = jaxino.warm_up(
        jax.random.key(0), compute_laplace_potential, np.zeros(DIMENSION), chains=2048
    )
    result, transfers = record_transfers(sampler, draws=320)
    chain_bytes = count_bytes(sampler.chains, np.ndarray)
    assert chain_bytes <= sum(transfers.uploaded) < chain_bytes + 1000
    assert len(transfers.host_arguments) >= 10
    assert max(transfers.host_arguments) == 16
    assert result.draws.nbytes < sum(transfers.final) < 1.5 * result.draws.nbytes


def test_draws_that_exceed_the_memory_budget_move_to_the_host_once(monkeypatch):
    sampler = jaxino.warm_up(
        jax.random.key(0), compute_laplace_potential, np.zeros(DIMENSION), chains=2048
    )
    expected, resident = record_transfers(sampler, draws=320)
    monkeypatch.setattr(sizing, "get_memory_budget", lambda: expected.draws.nbytes / 4)
    found, offloaded = record_transfers(sampler, draws=320)
    np.testing.assert_array_equal(found.draws, expected.draws)
    assert sum(offloaded.final) < sum(resident.final) / 3
    assert sum(offloaded.fetched + offloaded.final) == sum(resident.fetched + resident.final)
