"""The one table from a problem and a device to the implementations that sample it."""

import math
from collections.abc import Callable
from typing import NamedTuple

import jax

from jaxino.backends.local import LocalBackend
from jaxino.backends.mesh import MeshBackend
from jaxino.kernels.composition import Composition, KernelParameters
from jaxino.kernels.coordinate_hit_and_run import CoordinateHitAndRun
from jaxino.kernels.coordinate_metropolis import CoordinateMetropolis
from jaxino.kernels.lifted import LiftedProximal
from jaxino.kernels.reflective_hmc import ReflectiveHMC
from jaxino.kernels.sequential_conditional import SequentialConditional
from jaxino.kernels.sparse_hit_and_run import SparseCoordinateHitAndRun
from jaxino.kernels.split_hmc import SplitHMC, SplitParameters
from jaxino.kernels.student_t import StudentTCrankNicolson
from jaxino.preconditioners.dense import DensePreconditioner
from jaxino.preconditioners.low_rank import LowRankPreconditioner
from jaxino.protocols import Backend, Density, Kernel, Target

type Row = tuple[Callable[[Target], bool], list[Kernel]]

_MAX_ENSEMBLE_DIMENSION = 100
_MAX_ENSEMBLE_COST = 2e5  # of one evaluation of V for each coordinate
_MIN_GRADIENT_DIMENSION = 32  # below it, the kernels without gradients are as fast
_MAX_GRADIENT_FLOATS = 2**18  # per chain of an ensemble

# In each list, the first row whose condition holds supplies the kernels.
COORDINATE_KERNELS: list[Row] = [
    (SparseCoordinateHitAndRun.is_applicable, [SparseCoordinateHitAndRun()]),
    (lambda t: t.domain.is_constrained, [CoordinateHitAndRun()]),
    (lambda t: True, [CoordinateMetropolis()]),
]
_BOX_ROW: Row = SequentialConditional.is_applicable, [SequentialConditional()]
_UNCONSTRAINED_ROW: Row = lambda t: True, [StudentTCrankNicolson()]
JOINT_KERNELS: dict[str, list[Row]] = {
    "auto": [_BOX_ROW, (lambda t: t.domain.is_constrained, [ReflectiveHMC()]), _UNCONSTRAINED_ROW],
    "gradient_free": [
        _BOX_ROW,
        (lambda t: t.domain.is_constrained, [ReflectiveHMC(may_differentiate=False)]),
        _UNCONSTRAINED_ROW,
    ],
    "lifted": [(lambda t: True, [LiftedProximal()])],
}
ENSEMBLE_HMC, FEW_CHAIN_HMC = SplitHMC(min_step_size=0.03), SplitHMC(min_step_size=1e-12)


class StaticConfig(NamedTuple):
    """The choices that change the compiled program. The first three are the user's.

    Attributes:
        method: A key of `JOINT_KERNELS`.
        uses_gradient: Split HMC is among the kernels.
        has_few_chains: It is the only one, with a low-rank preconditioner.
        uses_optimizer: As in `Composition`.
    """

    method: str = "auto"
    max_trials: int = 1
    check_convexity: bool = True
    uses_gradient: bool = False
    has_few_chains: bool = False
    uses_optimizer: bool = True

    def match_parameters(self, parameters: KernelParameters) -> "StaticConfig":
        """Return the configuration that `parameters` were tuned in."""
        return self._replace(
            uses_gradient=isinstance(parameters.kernels[-1], SplitParameters),
            has_few_chains=isinstance(parameters.preconditioner, LowRankPreconditioner),
        )


class Components(NamedTuple):
    composition: Composition
    backend: Backend


def prefers_few_chains(density: Density, dimension: int, is_box: bool) -> bool:
    """Whether an ensemble would warm up slowly, and V has a gradient.

    Among general inequalities only a costly V counts, because reflections are most of the cost.
    """
    is_large = is_box and dimension > _MAX_ENSEMBLE_DIMENSION
    cost = density.estimate_cost()[0] * max(dimension, CoordinateMetropolis.block_size)
    is_slow = (is_large or cost > _MAX_ENSEMBLE_COST) and not density.is_uniform
    return is_slow and density.estimate_gradient_cost()[0] < math.inf


def can_ensemble_use_gradient(target: Target) -> bool:
    """Whether to measure split HMC beside the other kernels."""
    if target.domain.is_constrained or target.domain.get_shape()[0] < _MIN_GRADIENT_DIMENSION:
        return False
    cost, size = (
        (math.inf, 0) if target.density.is_uniform else target.density.estimate_gradient_cost()
    )
    return cost < math.inf and size <= _MAX_GRADIENT_FLOATS


def select_components(target: Target, config: StaticConfig, chain_count: int = 1) -> Components:
    """The backend uses all devices if `chain_count` divides among them, at least 4 on each."""
    if config.has_few_chains:
        composition = Composition(
            (FEW_CHAIN_HMC,), LowRankPreconditioner, *config[1:3], *config[4:]
        )
    else:
        coordinate, joint = (
            next(kernels for applies, kernels in rows if applies(target))
            for rows in (COORDINATE_KERNELS, JOINT_KERNELS[config.method])
        )
        kernels = *coordinate, *joint, *[ENSEMBLE_HMC] * config.uses_gradient
        composition = Composition(kernels, DensePreconditioner, *config[1:3])
    device_count = jax.device_count()
    is_divisible = device_count > 1 and chain_count % device_count == 0
    backend = MeshBackend if is_divisible and chain_count >= 4 * device_count else LocalBackend
    return Components(composition, backend(composition, chain_count, target.domain.get_shape()[0]))
