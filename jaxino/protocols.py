"""The five protocols that the layers program against, and the data that cross them.

Everything except `Backend` is pure JAX. A position is a flat vector of d coordinates, and a batch
has its chains on the last axis. Costs are rough nanoseconds per chain on a CPU core. They are
formulas and never timings, so that a key determines the draws.
"""

from collections.abc import Callable
from typing import Any, ClassVar, NamedTuple, Protocol, Self

import jax
import jax.numpy as jnp
from jax import Array

from jaxino.utils.algebra import QuadraticForm
from jaxino.utils.streams import RandomStream

MIN_SLACK = 1e-20  # a lower bound for slacks in denominators


class Density(Protocol):
    """The potential V of the density exp(-V). An implementation is a pytree of its data.

    Attributes:
        is_uniform: V is constant wherever it is finite.
        is_reparameterized: V takes the chains' coordinates, and not the user's.
        args: The user's traced arguments.
    """

    is_uniform: bool
    is_reparameterized: ClassVar[bool] = False
    args: tuple

    def compute_potential(self, position: Array) -> Array:
        """Return V at one position: inf or NaN outside the support."""

    def replace_args(self, args: tuple) -> Self:
        """Return the density for other `args` of the same shapes. The default ignores them."""
        return self

    def get_quadratic_form(self) -> QuadraticForm | None:
        """Return V in the chains' coordinates, up to a constant, if it is a known quadratic."""

    def estimate_cost(self) -> tuple[float, int]:
        """Return the cost of one evaluation, and the size of its largest temporary array."""

    def estimate_gradient_cost(self) -> tuple[float, int]:
        """The same for the gradient. The cost is inf if JAX cannot differentiate V in reverse."""
        cost, size = self.estimate_cost()
        return 2 * cost, size


class Preconditioner(Protocol):
    """The map x = mean + L z, under which the chains' z has about zero mean and unit covariance.

    An implementation is a pytree, and its factor L is private. Concrete data give NumPy arrays.
    Each has methods that refit it, for the stages of warm-up that go with it.
    """

    mean: Array

    @classmethod
    def build_identity(cls, mean: Array) -> Self:
        """Return the preconditioner with L = I."""

    def apply_factor(self, vectors: Array) -> Array:
        """Return L @ vectors."""

    def apply_transpose(self, rows: Array) -> Array:
        """Return rows @ L, which maps gradients and normals to whitened coordinates."""

    def apply_inverse(self, vectors: Array) -> Array:
        """Return inverse(L) @ vectors."""

    def build_covariance_product(self) -> Callable[[Array], Array]:
        """Return the function that multiplies by L @ L.T, as a pytree."""

    def whiten_position(self, position: Array) -> Array:
        """Return z, for one position or for a batch."""
        return self.apply_inverse(position - self.mean.reshape(-1, *[1] * (position.ndim - 1)))

    def compute_gaussian_potential(self, position: Array) -> Array:
        """Return |z|^2 / 2 for one position, in a form that `jax.grad` can differentiate."""
        return jnp.sum(self.whiten_position(position) ** 2) / 2

    def build_matrices(self) -> tuple[Array, Array]:
        """Return L and its inverse, for a caller that needs O(d^2) memory anyway."""

    def compute_scales(self) -> Array:
        """Return the standard deviation of each coordinate."""

    def compute_relative_float_spacing(self) -> Array:
        """Return the spacing of floats around the chains, in standard deviations of each z."""

    def compute_log_determinant(self) -> float:
        """Return log |det L|, on the host."""

    def scale_factor(self, scale: Any) -> Self:
        """Return the preconditioner whose factor is `scale` L."""


class DomainShape(NamedTuple):
    """Static sizes. All but `dimension` are 0 for an unconstrained domain."""

    dimension: int
    variable_count: int = 0
    row_count: int = 0
    facet_count: int = 0


class Domain(Protocol):
    """A polytope in the chains' coordinates, and the map from those to the user's. A pytree.

    Attributes:
        is_constrained: It has dense inequalities, unlike a box or a sparse polytope.
        has_transform: Its coordinates are not the user's, so `sample` returns float64.
        has_own_metric: `build_metric` ignores the preconditioner, which warm-up need not fit.
        axis_rows: If each axis meets few inequalities, row j lists those for axis j. Else None.
    """

    is_constrained: ClassVar[bool]
    has_transform: ClassVar[bool] = False
    has_own_metric: ClassVar[bool] = False
    axis_rows: Array | None

    def get_shape(self) -> DomainShape: ...

    def contains_position(self, position: Array) -> Any:
        """Return whether `position` is inside, in exact arithmetic too."""

    def compute_slack(self, position: Array) -> Array:
        """Return the distance to each inequality, less a margin for rounding."""

    def compute_normal_velocities(self, directions: Array) -> Array:
        """Return the rate at which each slack falls along each row of `directions`."""

    def compute_chord(self, slack: Array, normal_velocities: Array) -> tuple[Array, Array]:
        """Return 1 / distance to the boundary, forwards and backwards: 0 if there is none."""
        inverse_times = normal_velocities / jnp.maximum(slack, MIN_SLACK)
        return jnp.max(inverse_times, initial=0), -jnp.min(inverse_times, initial=0)

    def build_flow(self, preconditioner: Preconditioner, reference: Any, limit: Array) -> Any:
        """Return the `Flow` of a `GaussianReference` or of None, with `limit` reflections."""

    def build_drift(self, preconditioner: Preconditioner, limit: Array) -> "Drift":
        """Return the motion between two kicks of split HMC, with `limit` reflections."""

    def build_metric(self, preconditioner: Preconditioner) -> Any:
        """Return what supplies `apply_factor`, its inverse and the covariance for velocities."""
        return preconditioner

    def get_coupled_mask(self) -> Any:
        """Return which coordinates a preconditioner may correlate with others; None for none."""
        return True

    def project_position(self, position: Array) -> Array:
        """Return the nearest point of the domain if that is cheap to find, or else `position`."""
        return position

    def build_axes(self, preconditioner: Preconditioner) -> Array:
        """Return d columns of unit whitened length that each change one variable of the user's."""

    def transform_to_user(self, points: Any) -> Any:
        """Map NumPy or JAX points, with coordinates on the last axis, to the user's variables."""

    def build_exact_transform(self) -> Callable[[Any], Any]:
        """Return `transform_to_user` for rows on the host, without the chains' rounding error."""
        return self.transform_to_user

    def transform_directions(self, columns: Any) -> Any:
        """Apply the linear part of `transform_to_user` to the columns of a matrix."""

    def standardize_positions(self, preconditioner: Preconditioner, positions: Array) -> Array:
        """Return the user's variables for a batch, centred and scaled by `preconditioner`."""


class Drift(Protocol):
    """The exact Hamiltonian motion of a reference exp(-R) in a domain, for one chain. A pytree.

    A velocity is in the chains' coordinates, and has the preconditioner's covariance.
    """

    def compute_acceleration(self, position: Array) -> Any:
        """Return minus that covariance times the gradient of R."""
        return 0

    def advance_state(self, position: Array, velocity: Array, time: Array) -> tuple:
        """Return the position and the velocity after `time`, and the number of reflections.

        A motion that exceeds a limit returns a velocity with a NaN, and so must its reverse.
        """


class Target(NamedTuple):
    """What is sampled: a density restricted to a domain. Methods take the chains' coordinates."""

    density: Density
    domain: Domain

    def get_argument(self, position: Array) -> Array:
        """Return the position in the coordinates that the density takes."""
        is_direct = self.density.is_reparameterized
        return position if is_direct else self.domain.transform_to_user(position)

    def compute_potential(self, position: Array) -> Array:
        """Return V at a position that is known to be in the domain."""
        return self.density.compute_potential(self.get_argument(position))

    def compute_constrained_potential(self, position: Array) -> Array:
        """Return V, or inf outside the domain."""
        is_inside = self.domain.contains_position(position)
        return jnp.where(is_inside, self.compute_potential(position), jnp.inf)

    def compute_gradient(self, position: Array) -> Array:
        """Return the gradient of V, with zeros wherever it is not finite or does not exist."""
        try:
            gradient = jax.grad(self.compute_potential)(position)
        except Exception:  # each primitive without a derivative raises an error of its own
            return jnp.zeros_like(position)
        return jnp.where(jnp.isfinite(gradient), gradient, 0)

    def _estimate_transform_cost(self) -> float:
        dimension, variable_count, *_ = self.domain.get_shape()
        return 0 if self.density.is_reparameterized else variable_count * dimension / 40

    def estimate_cost(self) -> float:
        """Return the cost of `compute_potential`."""
        return self.density.estimate_cost()[0] + self._estimate_transform_cost()

    def estimate_gradient_cost(self) -> float:
        """Return the cost of `compute_gradient`, or inf if V has no gradient."""
        return self.density.estimate_gradient_cost()[0] + 2 * self._estimate_transform_cost()


class LiftedPoint(NamedTuple):
    """A point of the lifted space {(x, level) : V(x) <= level}.

    Attributes:
        level_slack: level - V(position). It stays near 1 however large V is, so loses no digits.
        cache: Functions of the position that the diffusion maintains.
    """

    position: Array
    level_slack: Array
    cache: Any = ()


class ProposalInfo(NamedTuple):
    """Whether a diffusion returned its start for an internal reason, and its reflections."""

    is_aborted: Any = False
    reflection_count: Any = 0.0

    @classmethod
    def from_trajectory(cls, duration: Array, remaining: Array, count: Array) -> Self:
        """Extrapolate the `count` of a trajectory that stopped with time `remaining`."""
        return cls(
            remaining > 0, count * duration / jnp.maximum(duration - remaining, duration / 4)
        )


class KernelInfo(NamedTuple):
    """Sums over steps, for each chain. A step is `capped` if it rejected all its trials."""

    trials: Array
    capped: Array
    nans: Array
    aborted: Array
    reflections: Array
    squared_reflections: Array

    @classmethod
    def build_zeros(cls, potential: Array) -> Self:
        count, total = jnp.zeros_like(potential, jnp.int32), jnp.zeros_like(potential)
        return cls(count, count, count, count, total, total)

    def add_info(self, other: "KernelInfo") -> "KernelInfo":
        return KernelInfo(*(a + jnp.asarray(b, a.dtype) for a, b in zip(self, other, strict=True)))


class Diffusion(Protocol):
    """A proposal for one chain, reversible for a reference measure exp(-R). A pytree.

    Only the two `draw_` methods see a batch. A diffusion adds the change in R to `level_slack`.

    Attributes:
        launch_count: A lower bound on the GPU launches of one step, which sizes loop blocks.
        has_scatter: A step scatters into an array, which XLA:CPU compiles differently.
    """

    launch_count: ClassVar[int] = 2
    has_scatter: ClassVar[bool] = False

    def bind_target(self, target: Target) -> Self:
        """Return the diffusion for this V. Only one that follows V's gradient depends on it."""
        return self

    def init_point(self, position: Array, level_slack: Array) -> LiftedPoint:
        """Return the point, with its cache."""
        return LiftedPoint(position, level_slack)

    def get_position(self, point: LiftedPoint) -> Array:
        """Return the position at the end of a sequence of steps."""
        return point.position

    def draw_step_noise(self, stream: RandomStream) -> Any:
        """Return the noise for `begin_step`."""
        return stream.draw_exponential(0)

    def begin_step(self, point: LiftedPoint, step: Array, noise: Any) -> tuple[LiftedPoint, Any]:
        """Return the point, and auxiliary variables that stay fixed through the step's trials.

        The default redraws the level as V + Exp(1), a Gibbs update, and keeps the step's index.
        """
        return point._replace(level_slack=noise), step

    def draw_proposal_noise(self, stream: RandomStream) -> Any:
        """Return the noise for `propose_point`."""

    def propose_point(
        self, point: LiftedPoint, auxiliary: Any, noise: Any, half_steps: int
    ) -> tuple[LiftedPoint, ProposalInfo]:
        """Diffuse for one half-step, or for two at once."""


class Observation(NamedTuple):
    """What one iteration of warm-up gives a kernel to adapt to.

    Attributes:
        did_run: For each of the kernel's step sizes, whether the iteration used it.
        acceptance_rate, info: Of the kernel that ran.
        preconditioner: The updated estimate. `previous_preconditioner` is the one that was used.
        learning_rate: The weight of this iteration in running averages.
        axis_name: The axis over which `average_chains` must pool devices.
    """

    did_run: Array
    acceptance_rate: Array
    info: KernelInfo
    positions: Array
    previous_preconditioner: Preconditioner
    preconditioner: Preconditioner
    learning_rate: Array
    axis_name: str | None


class Kernel(Protocol):
    """A family of diffusions, with its tuning rule. Each member leaves the target invariant.

    An instance is a stateless, static argument of `jit`, so it must not define `__eq__`. The caller
    owns its parameters, a pytree of fixed shapes, and freezes them before any draw is kept.
    Integer parameters are loop counts, and are set to 0 for a sampler that has failed.

    Attributes:
        max_trials: The most trials for which a step is exact, which limits the user's option.
        block_size: Steps are counted, and their noise is drawn, in blocks of so many.
        stays_in_domain: Proposals leave the domain only by rounding, so it is tested per sequence.
        is_exclusive: After warm-up it runs alone, and keeps the level between steps.
        uses_covariance: Its reference is the chains' covariance, so it needs a precise estimate,
            and other kernels to free it from the tails.
        uses_quadratic_form: For a quadratic V its reference is V, so it may need no other kernel.
    """

    max_trials: ClassVar[int] = 2**30
    block_size: ClassVar[int] = 1
    stays_in_domain: ClassVar[bool] = False
    is_exclusive: ClassVar[bool] = False
    uses_covariance: ClassVar[bool] = False
    uses_quadratic_form: ClassVar[bool] = False

    def init_parameters(self, target: Target, position: Array) -> Any:
        """Return the parameters for chains that all start at `position`."""

    def build_step(self, target: Target, preconditioner: Preconditioner, parameters: Any) -> Any:
        """Return the `Diffusion` of these parameters."""

    def adapt_parameters(self, target: Target, parameters: Any, observation: Observation) -> Any:
        """Return the parameters for the next iteration. It is called after every iteration."""

    def estimate_cost(self, target: Target, parameters: Any) -> Any:
        """Return the cost of one step. The host calls this too, with NumPy parameters."""


class Backend(Protocol):
    """Runs a fixed number of chains on devices. Chains are a list of shards, which stay there.

    With several processes, all must make the same calls in the same order.

    Attributes:
        capacity: The most draws per chain of one compiled call.
        queue_length: The most calls in one `run_sampling`.
    """

    chain_count: int
    shard_count: int
    capacity: int
    queue_length: int

    def put_on_device(self, tree: Any) -> Any:
        """Copy data that all chains share."""

    def put_chains(self, chains: Any) -> list:
        """Copy an `EnsembleState` from the host, and return its shards."""

    def resize_chains(self, source: "Backend", shards: list) -> list:
        """Make chain i a copy of chain i mod n of `source`'s n, with its own random stream."""

    def fetch_tree(self, tree: Any) -> Any:
        """Copy to the host, on every process."""

    def synchronize_flag(self, flag: bool) -> bool:
        """Return whether `flag` holds on any process, for decisions that depend on the time."""

    def init_warmup(self, target: Target, start: Array) -> Any:
        """Return the `WarmupCarry` of chains at `start`."""

    def run_warmup(
        self, target: Target, start: Array, key_data: Array, successor: "Backend", report: Callable
    ) -> Any:
        """Return the last `WarmupCarry`. `report(carry)` precedes each call, and may raise.

        `successor` will draw afterwards, so its program may be compiled meanwhile.
        """

    def run_sampling(self, inputs: Any, counts: list[int], thin: int, shards: list) -> list:
        """Return a `CallOutput` for each of `counts`: so many draws per chain, `thin` cycles apart.

        `inputs` holds the target, the parameters, the step counters and the key data.
        """

    def fetch_totals(self, outputs: list) -> list:
        """Return the `Totals` of each call: a few scalars, whatever the number of chains."""
