"""The reflection loop as one Pallas kernel for NVIDIA GPUs. No other module imports Pallas.

A block of 128 threads holds a tile of shape (chains, rows) in registers for the whole trajectory.
Each chain has as few threads as keep its rows in registers, so that up to 512 rows it lies within
a warp, and reductions over rows need no shared memory. A reflection reads one row of the Gram
matrix per chain, and nothing else.
"""

from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.experimental import pallas
from jax.experimental.mosaic import gpu as mosaic
from jax.experimental.pallas import mosaic_gpu as plgpu
from jax.extend.mlir import ir
from jax.extend.mlir.dialects import arith, vector

from jaxino.ops.reflections import Dynamics, Trajectory, reflect_once

_BLOCK_THREADS, _WARP_THREADS = 128, 32
_VECTOR_WIDTH = 4  # floats per load
_ROWS_PER_THREAD = 16  # twice as many use all 255 registers, so few warps fit a multiprocessor


def _count_threads_per_chain(row_count: int) -> int:
    required = pallas.next_power_of_2(pallas.cdiv(row_count, _ROWS_PER_THREAD))
    return min(max(required, 2), _BLOCK_THREADS)


def count_padding_rows(row_count: int) -> int:
    """Return the rows to add, so that every thread holds whole vectors."""
    return -row_count % (_count_threads_per_chain(row_count) * _VECTOR_WIDTH)


def _build_layout(thread_count: int) -> Any:
    """Give each chain `thread_count` adjacent threads, and each thread whole vectors of rows."""
    lane_count = min(thread_count, _WARP_THREADS)
    tiles = (
        (_BLOCK_THREADS // thread_count, thread_count * _VECTOR_WIDTH),
        (_WARP_THREADS // lane_count, lane_count * _VECTOR_WIDTH),
        (_VECTOR_WIDTH,),
    )
    layout = mosaic.TiledLayout(
        plgpu.Tiling(tiles), (-5, -4), (-3, -2), -1, _check_canonical=False
    ).canonicalize()
    return plgpu.Layout.TILED(layout.tiling, layout.warp_dims, layout.lane_dims, layout.vector_dim)


def _gather_vectors(_: Any, table: Any, offsets: Any) -> Any:
    """Load each register of a tile from the flat `table`, at the register's first offset."""
    vector_type, registers = ir.VectorType.get([_VECTOR_WIDTH], ir.F32Type.get()), offsets.registers
    loaded = registers.copy()
    for index, register in enumerate(registers.flat):
        offset = arith.index_cast(ir.IndexType.get(), vector.extract(register, [], [0]))
        loaded.flat[index] = vector.load(vector_type, table, [offset], alignment=4 * _VECTOR_WIDTH)
    return mosaic.FragmentedArray(_registers=loaded, _layout=offsets.layout, _is_signed=None)


def _approximate_reciprocal(_: Any, tile: Any) -> Any:
    """One instruction, accurate to one unit of rounding. A division also scales subnormals."""
    return tile._pointwise(tile._lift_fast_instr("rcp.approx.ftz.f32"))


class _TileOperations(NamedTuple):
    """`RowOperations` on a tile of shape (chains, rows), whose scalars have shape (chains,)."""

    table: Any
    shape: tuple[int, int]
    layout: Any
    interpret: bool

    def get_row_indices(self) -> Array:
        return plgpu.layout_cast(lax.broadcasted_iota(jnp.int32, self.shape, 1), self.layout)

    def broadcast_scalar(self, scalar: Array) -> Array:
        return plgpu.layout_cast(lax.broadcast_in_dim(scalar, self.shape, (0,)), self.layout)

    def divide(self, numerator: Array, denominator: Array) -> Array:
        if self.interpret:
            return numerator / denominator
        return numerator * self._inline(_approximate_reciprocal, self.layout)(denominator)

    def find_maximum(self, function: Callable[..., Array], *arrays: Any) -> tuple[Array, Array]:
        values = function(*arrays)
        maximum = jnp.max(values, 1)
        is_maximum = values == self.broadcast_scalar(maximum)
        return jnp.max(jnp.where(is_maximum, self.get_row_indices(), 0), 1), maximum

    def get_entry(self, array: Array, index: Array) -> Array:
        is_entry = self.get_row_indices() == self.broadcast_scalar(index)
        return jnp.sum(jnp.where(is_entry, array, 0), 1)

    def add_to_entry(self, array: Array, index: Array, amount: Array) -> Array:
        is_entry = self.get_row_indices() == self.broadcast_scalar(index)
        return jnp.where(is_entry, array + self.broadcast_scalar(amount), array)

    def get_gram_row(self, index: Array) -> Array:
        offsets = self.broadcast_scalar(index * self.shape[1]) + self.get_row_indices()
        if self.interpret:
            return self.table[...][offsets]
        return self._inline(_gather_vectors, plgpu.RefType(), self.layout)(self.table, offsets)

    def _inline(self, emit: Callable[..., Any], *argument_types: Any) -> Callable[..., Array]:
        """Wrap an operation that Pallas lacks, and that its interpreter therefore cannot run."""
        tile_type = plgpu.ShapeDtypeStruct(self.shape, jnp.dtype("float32"), self.layout)
        return plgpu.inline_mgpu(arg_types=argument_types, return_type=tile_type)(emit)


def integrate_fused(
    dynamics: Dynamics,
    slack: Array,
    normal_velocity: Array,
    duration: Array,
    interpret: bool = False,
) -> tuple[Array, Array, Array]:
    """`integrate_with_xla` in float32, for a batch of trajectories on the leading axis."""
    chain_count, row_count = slack.shape
    thread_count = _count_threads_per_chain(row_count)
    layout, tile_chains = _build_layout(thread_count), _BLOCK_THREADS // thread_count
    tile_width = thread_count * _VECTOR_WIDTH
    row_padding = 0, count_padding_rows(row_count)
    chain_padding = 0, -chain_count % tile_chains
    tile_shape = tile_chains, row_count + row_padding[1]

    def body(shared: Any, inputs: tuple, impulses_out: Any, scalars_out: Any) -> None:
        chains = pallas.ds(lax.axis_index("tile") * tile_chains, tile_chains)
        rows = _TileOperations(shared.scaled_gram_matrix, tile_shape, layout, interpret)
        load = partial(plgpu.load, optimized=False)
        slack, velocity = (load(ref.at[chains], layout=layout) for ref in inputs[:2])
        duration = load(inputs[2].at[chains], layout=layout.reduce(1))
        loaded = shared._replace(max_reflections=shared.max_reflections[0])

        def load_row(ref: Any) -> Array:
            row = load(ref, layout=layout.reduce(0))
            return plgpu.layout_cast(lax.broadcast_in_dim(row, tile_shape, (1,)), layout)

        if shared.precision is not None:
            loaded = loaded._replace(precision=shared.precision[0], force=load_row(shared.force))
        if shared.widths is not None:
            loaded = loaded._replace(widths=load_row(shared.widths))
        zero = plgpu.layout_cast(jnp.zeros_like(duration), layout.reduce(1))
        impulses = plgpu.layout_cast(jnp.zeros_like(slack), layout)
        start = Trajectory(impulses, duration, zero, slack, velocity, zero.astype(jnp.int32), zero)
        step = partial(reflect_once, rows, loaded)
        end = lax.fori_loop(jnp.int32(0), loaded.max_reflections + 1, step, start)
        impulses_out[chains] = end.impulses
        # A store must cover whole 32-byte sectors, so the two scalars share a narrow tile.
        narrow = rows._replace(shape=(tile_chains, tile_width))
        scalars = map(narrow.broadcast_scalar, (end.remaining_time, end.reflection_count))
        scalars_out[chains] = jnp.where(narrow.get_row_indices() == 0, *scalars)

    # A padded row has no velocity and no force, so it is never hit. A padded chain has no time.
    gram, max_reflections, precision, force, widths = dynamics
    table: Any = jax.new_ref(jnp.pad(gram, row_padding).ravel())  # inline code requires a Ref
    shared = Dynamics(table, max_reflections.reshape(1))
    if widths is not None:
        shared = shared._replace(widths=jnp.pad(widths, row_padding))
    if precision is not None and force is not None:
        shared = shared._replace(precision=precision.reshape(1), force=jnp.pad(force, row_padding))
    slack = jnp.pad(slack, (chain_padding, row_padding))
    normal_velocity = jnp.pad(normal_velocity, (chain_padding, row_padding))
    duration = jnp.pad(duration, chain_padding)
    impulses, scalars = plgpu.kernel(
        body,
        out_type=[
            jax.ShapeDtypeStruct((len(slack), n), jnp.float32) for n in (tile_shape[1], tile_width)
        ],
        grid=(len(slack) // tile_chains,),
        grid_names=("tile",),
        compiler_params=plgpu.CompilerParams(approx_math=True),
        interpret=plgpu.InterpretGPUParams() if interpret else None,
    )(shared, (slack, normal_velocity, duration))
    return impulses[:chain_count, :row_count], scalars[:chain_count, 0], scalars[:chain_count, 1]
