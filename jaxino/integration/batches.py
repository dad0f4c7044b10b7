"""The size of a batch of chains, the length of a compiled call, and where the calls run."""

import math
from collections.abc import Callable, Iterable
from typing import Any

import jax
import numpy as np

from jaxino.backends.sizing import MAX_CHAINS_PER_DEVICE, count_fitting_chains
from jaxino.backends.threads import get_call_budget, map_in_threads
from jaxino.kernels.composition import KernelParameters
from jaxino.protocols import Target
from jaxino.runtime.components import StaticConfig, select_components
from jaxino.utils.platforms import is_accelerator

_CPU_BATCH_SIZE = 256
_CPU_GROUP_SIZE = 16
_MIN_ACCELERATOR_BATCH_SIZE = 2**11
_MAX_SEQUENTIAL_STEPS = 20_000  # per call on an accelerator, where each takes about 50 microseconds


class BatchPolicy:
    """Divides chains into batches, and batches into groups that are annealed together.

    On a CPU every batch has one size, and the batches of a group run in threads. On an accelerator
    a group is one batch, whose size follows the number of chains required. Each size is compiled
    separately, so there are at most two: `pilot_size`, and one larger size.

    Attributes:
        pilot_size: The number of chains in a batch of the pilot.
        min_batch_count: The number of batches in the pilot. Every run is a multiple of it.
        group_size: The maximum number of batches in a group.
    """

    def __init__(self, target: Target, parameters: KernelParameters, try_count: int) -> None:
        self._target, self._is_accelerator = target, is_accelerator()
        self._composition = select_components(
            target, StaticConfig().match_parameters(parameters)
        ).composition
        self._production_size: int | None = None
        if self._is_accelerator:
            self.pilot_size = _MIN_ACCELERATOR_BATCH_SIZE
            self.min_batch_count = self.group_size = 1
            self._max_size = self._compute_max_size(parameters, try_count)
        else:
            is_small = len(parameters.preconditioner.mean) <= 100
            divisor = 4 if self._composition.has_few_chains else 1 if is_small else 2
            self.pilot_size = self._max_size = _CPU_BATCH_SIZE // divisor
            self.min_batch_count, self.group_size = 2, _CPU_GROUP_SIZE
        self.min_chain_count = self.min_batch_count * self.pilot_size

    def select_batches(self, chain_count: float) -> tuple[int, int]:
        """Return the size and the number of the batches that hold about `chain_count` chains."""
        size = self.pilot_size
        if chain_count > size:
            if self._production_size is None:
                self._production_size = min(2 ** math.ceil(math.log2(chain_count)), self._max_size)
            size = self._production_size
        multiple = self.min_batch_count * size
        round_count = math.ceil if self._is_accelerator else round
        return size, self.min_batch_count * max(round_count(chain_count / multiple), 1)

    def run_tasks(self, tasks: Iterable[Callable[[], Any]]) -> list:
        """Call each of `tasks`, in threads on a CPU, and wait for the arrays that they return.

        Waiting leaves no queued work to outlast `max_time` or Ctrl-C.
        """
        map_tasks: Callable = map if self._is_accelerator else map_in_threads
        return list(map_tasks(lambda task: jax.block_until_ready(task()), tasks))

    def estimate_kernel_costs(self, parameters: KernelParameters) -> list[float]:
        """Return the cost of a block of coordinate steps and of a joint step, for one chain."""
        return list(map(float, self._composition.estimate_block_costs(self._target, parameters)))

    def compute_max_stages(self, parameters: KernelParameters, chain_count: int) -> int:
        """Return the number of stages that `chain_count` chains complete in about one second."""
        stages = get_call_budget() / (chain_count * self.estimate_stage_cost(parameters))
        if self._is_accelerator:  # a small batch is limited by latency, not by arithmetic
            (*block_counts, joint_count), joint = (
                parameters.block_counts.tolist(),
                parameters.kernels[-1],
            )
            kicks = float(joint.count_mean_kicks()) if self._composition.has_few_chains else 1
            joint_steps = kicks * (2 + int(getattr(joint, "max_reflections", 0)))
            steps = (
                4
                + self._composition.kernels[0].block_size * sum(block_counts)
                + joint_steps * joint_count
            )
            stages = min(stages, _MAX_SEQUENTIAL_STEPS / steps)
        return max(int(stages), 1)

    def estimate_stage_cost(self, parameters: KernelParameters) -> float:
        """Return the cost of one cycle of the kernels, for one chain."""
        return float(np.dot(parameters.block_counts, self.estimate_kernel_costs(parameters)))

    def _compute_max_size(self, parameters: KernelParameters, try_count: int) -> int:
        """Return the largest batch size that fits in memory and runs one stage in a call."""
        fitting = count_fitting_chains(self._target, parameters.preconditioner.mean, 4 * try_count)
        affordable = get_call_budget() / self.estimate_stage_cost(parameters)
        limit = min(fitting, affordable, MAX_CHAINS_PER_DEVICE)
        return 2 ** int(math.log2(max(limit, self.pilot_size)))
