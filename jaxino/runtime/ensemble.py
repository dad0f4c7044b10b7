"""A sampler whose chains stay on the devices between calls."""

import dataclasses
from typing import Any, NamedTuple, Self

import jax
import numpy as np

from jaxino.backends.programs import copy_chains, rank_axes, select_evaluator
from jaxino.backends.threads import get_call_budget
from jaxino.diagnostics import inspection
from jaxino.diagnostics.inspection import Inspection
from jaxino.kernels.composition import RunInputs
from jaxino.protocols import Backend
from jaxino.runtime.components import select_components
from jaxino.runtime.sampler import Sampler
from jaxino.utils.platforms import is_accelerator

_LATENCY_BOUND_CHAINS = 2**14  # a step of fewer chains takes an accelerator about as long


class DeviceEnsemble(NamedTuple):
    """`inputs` and `shards` are on `backend`. `template` lacks the chains and the counters."""

    backend: Backend
    template: Sampler
    inputs: RunInputs
    shards: list

    @classmethod
    def upload_sampler(cls, sampler: Sampler, key_data: Any) -> Self:
        backend = select_components(sampler.target, sampler.config, sampler.num_chains).backend
        state = sampler.parameters, sampler.chains, sampler.counters
        parameters, chains, counters = backend.fetch_tree(state)
        template = dataclasses.replace(sampler, parameters=parameters, chains=None, counters=None)  # type: ignore[arg-type]
        shared = backend.put_on_device((sampler.target, parameters, counters))
        return cls(backend, template, RunInputs(*shared, key_data), backend.put_chains(chains))  # type: ignore[call-arg]

    def fetch_sampler(self) -> Sampler:
        shards, counters = self.backend.fetch_tree((self.shards, self.inputs.counters))
        chains = jax.tree.map(lambda *parts: np.concatenate(parts, -1), *shards)
        return dataclasses.replace(self.template, chains=chains, counters=counters)

    def resize_chains(self, backend: Backend) -> Self:
        """Keep as many chains as `backend` runs, or repeat all of them until there are so many."""
        source, inputs = self.backend, self.inputs
        if backend.chain_count == source.chain_count:
            return self
        if type(backend) is not type(source):
            inputs = RunInputs._make(
                (*backend.put_on_device(source.fetch_tree(inputs[:3])), *inputs[3:])
            )
        shards = backend.resize_chains(source, self.shards)
        return self._replace(backend=backend, inputs=inputs, shards=shards)

    def _fetch_first_chains(self) -> list[np.ndarray]:
        count, shards = inspection.MAX_INSPECTED_CHAINS, self.shards
        is_large = (size := len(shards[0].ids)) > 2 * count
        first = (
            [copy_chains(shards[:1], np.uint32(0), count)]
            if is_large
            else shards[: -(-count // size)]
        )
        fetched = self.backend.fetch_tree([shard[:2] for shard in first])
        return [np.concatenate(parts, -1) for parts in zip(*fetched, strict=True)]

    def inspect_target(self, recent_chains: Any) -> Inspection:
        """Inspect V around the NumPy `recent_chains`, or if those are None, around the chains."""
        target, fetch = self.inputs.target, self.backend.fetch_tree
        if not inspection.needs_inspection(target):
            return Inspection()
        chains = recent_chains or self._fetch_first_chains()
        inputs = (
            self.template.parameters.preconditioner.mean,
            chains,
            self.template.config.check_convexity,
        )
        rank = (lambda _, *a: fetch(rank_axes(target, *a))) if recent_chains else None
        evaluator = select_evaluator(target)
        return inspection.inspect_target(
            self.template.target, *inputs, lambda _, *a: fetch(evaluator(target, *a)), rank
        )

    def estimate_cycle_cost(self) -> float:
        target, parameters = self.template.target, self.template.parameters
        composition = select_components(target, self.template.config).composition
        costs = composition.estimate_block_costs(target, parameters)
        return float(np.dot(parameters.block_counts, np.array(costs)))

    def count_affordable_draws(self, thin: int) -> int:
        """Return the draws per chain that take about a second, by a formula and not a timer."""
        chain_count = max(self.backend.chain_count, _LATENCY_BOUND_CHAINS * is_accelerator())
        return max(int(get_call_budget() / (chain_count * thin * self.estimate_cycle_cost())), 1)

    def run_calls(self, counts: list[int], thin: int) -> tuple[Self, list]:
        """Return the ensemble after `Backend.run_sampling`, and the outputs."""
        outputs = self.backend.run_sampling(self.inputs, counts, thin, self.shards)
        inputs = self.inputs._replace(counters=outputs[-1].counters)
        return self._replace(inputs=inputs, shards=[r.chains for r in outputs[-1].results]), outputs
