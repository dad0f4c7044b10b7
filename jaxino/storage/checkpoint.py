"""The checkpoint of a run of `sample`: a saved sampler, with the draws so far."""

import dataclasses
import time
from contextlib import ExitStack
from typing import Any, Self

import jax
import numpy as np

from jaxino.backends.mesh import check_processes_agree
from jaxino.errors import InputError
from jaxino.runtime.components import StaticConfig
from jaxino.runtime.domain_argument import split_domain
from jaxino.runtime.draws import DrawBlock, DrawBuffer, SamplingStage
from jaxino.runtime.result import Result
from jaxino.runtime.sampler import Sampler
from jaxino.storage import archive, file_keys, identity, samplers
from jaxino.utils.hashing import compute_named_digest

MIN_WRITE_INTERVAL = 1.0  # seconds
# Each write holds every draw so far. Waiting this many times as long as the last one took keeps
# their total to a fixed share of the run, however long it is.
WRITE_INTERVAL_FACTOR = 20


def _decode_buffer(stored: archive.Archive, shard_count: int) -> DrawBuffer:
    run = stored.header["run"]
    stages = [SamplingStage(required) for required in run["goals"]]
    for index, required in enumerate(run["goals"]):
        if (draws := stored.arrays.get(f"stage{index}.draws")) is not None:
            sums = stored.arrays[f"stage{index}.powers"].astype(draws.dtype)
            shard_sums = tuple(np.split(sums, shard_count, -1))
            block = DrawBlock(np.split(draws, shard_count), draws.shape[1])
            stages[index] = SamplingStage(required, block.draw_count, shard_sums, (block,))
    counts = run["thin"], run["cycles"], np.array(run["totals"]), run["pairs"], run["holes"]
    return DrawBuffer(stages, *counts, run.get("request"))


class Checkpoint:
    """The file of one run, which its key and the sampler that it began from, if any, identify.

    As a context, it locks the file and reads it.
    """

    def __init__(self, path: Any, key_data: Any, origin: Sampler | None) -> None:
        self.path = archive.read_path(path)
        self._origin, self._run = origin, {"key": np.asarray(key_data).tolist(), "origin": None}
        if origin is not None:
            domain = file_keys.encode_domain(origin.target.domain)
            named = {key: array for key, array in domain.items() if key.startswith("chart.")}
            named |= file_keys.encode_fields(origin.chains, origin.counters)
            self._run["origin"] = compute_named_digest(named).hex()
        self._stored: archive.Archive | None = None
        self._problem: archive.Archive | None = None
        self._next_write_time = 0.0

    def __enter__(self) -> Self:
        with ExitStack() as stack:
            cycles = -2  # if one process fails here, the others must not wait for it
            try:
                if jax.process_index() == 0:
                    stack.enter_context(archive.lock_path(self.path))
                self._stored = self._read_run() if self.path.exists() else None
                cycles = -1 if self._stored is None else self._stored.arrays["clock.cycles"].item()
            finally:
                check_processes_agree(cycles, "checkpoint. Share one that no other run is using")
            self._lock = stack.pop_all()
        return self

    def __exit__(self, *_: object) -> None:
        self._lock.close()

    def _read_run(self) -> archive.Archive:
        header, _ = stored = archive.read_archive(self.path)
        if "run" not in header:
            raise InputError(
                f"{self.path} holds a saved sampler, which a checkpoint would overwrite. Use "
                "another path; to continue from this one, pass load(path, ...) in place of V."
            )
        self._require_same(header["run"]["key"] == self._run["key"], "key")
        self._require_same(header["run"]["origin"] == self._run["origin"], "starting sampler")
        return stored

    def _advance_origin(self, origin: Sampler, stored: archive.Archive) -> Sampler:
        state, counters = file_keys.decode_state(stored.arrays)
        parameters = file_keys.decode_parameters(stored.arrays, origin.config.method)
        changes: Any = {"chains": state, "counters": counters, "has_new_args": np.False_}
        return dataclasses.replace(origin, parameters=parameters, **changes)

    def read_result(self, x0: Any, domain: Any) -> Result:
        """Return the stored draws without evaluating V, for a run that ended while it resumed."""
        stored = self._stored or self._read_run()
        if self._origin is None:
            polytope = split_domain(domain, x0).polytope
            sampler = samplers.decode_without_density(self.path, stored, x0, polytope)
        else:
            sampler = self._advance_origin(self._origin, stored)
        return Result.from_buffer(sampler, _decode_buffer(stored, 1))

    def read_sampler(
        self, V: Any, x0: Any, domain: Any, args: Any, chains: int | None, config: StaticConfig
    ) -> Sampler | None:
        """Return the stored sampler if there is a file, which must be of this same run."""
        if self._stored is None:
            return None
        if self._origin is not None:
            is_checked = self._stored.header["check_convexity"]
            self._require_same(is_checked >= self._origin.config.check_convexity, "check_convexity")
            sampler = self._advance_origin(self._origin, self._stored)
            return identity.verify_sampler(self.path, self._stored, sampler)
        sampler = samplers.decode_sampler(self.path, self._stored, V, x0, domain, args)
        self._require_same(chains in (None, sampler.num_chains), "number of chains")
        self._require_same(
            config[:3] == sampler.config[:3], "method, max_trials or check_convexity"
        )
        return sampler

    def _require_same(self, is_same: bool, description: str) -> None:
        if not is_same:
            raise InputError(
                f"The checkpoint {self.path} is of a run with a different {description}. Repeat "
                "that call to resume it, or start afresh with another path."
            )

    def take_buffer(self, shard_count: int) -> DrawBuffer | None:
        """Return the stored draws, if any, split into `shard_count` shards."""
        stored, self._stored = self._stored, None
        return stored and _decode_buffer(stored, shard_count)

    def is_due(self) -> bool:
        return jax.process_index() == 0 and time.monotonic() >= self._next_write_time

    def write_run(self, sampler: Sampler, buffer: DrawBuffer) -> None:
        if jax.process_index() != 0:
            return
        self._problem = self._problem or samplers.encode_problem(sampler)
        start = time.monotonic()
        arrays = self._problem.arrays | file_keys.encode_fields(sampler.chains, sampler.counters)
        buffer.move_draws_to_host()
        for index, (_, draw_count, sums, blocks) in enumerate(buffer.stages):
            if draw_count:
                shards = zip(*(block.buffers for block in blocks), strict=True)
                arrays[f"stage{index}.draws"] = np.block([[[a] for a in shard] for shard in shards])
                shard_sums = jax.device_get(sums)
                arrays[f"stage{index}.powers"] = np.concatenate(shard_sums, -1, dtype=float)
        run = self._run | {
            "thin": int(buffer.thin),
            "cycles": int(buffer.cycles),
            "pairs": int(buffer.midpoint_count),
            "holes": int(buffer.infeasible_midpoints),
            "goals": [int(stage.required_draws) for stage in buffer.stages],
            "totals": buffer.totals.tolist(),
            "request": buffer.request,
        }
        header = self._problem.header | {"run": run}
        archive.write_archive(self.path, archive.Archive(header, arrays))
        end = time.monotonic()
        self._next_write_time = end + max(MIN_WRITE_INTERVAL, WRITE_INTERVAL_FACTOR * (end - start))
