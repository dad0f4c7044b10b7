"""What `sample` returns."""

import copy
import dataclasses
import html
import itertools
import math
from typing import TYPE_CHECKING, Any, Self

import jax
import numpy as np

from jaxino.backends.programs import reduce_moments
from jaxino.backends.threads import map_in_threads
from jaxino.diagnostics.autocorrelation import estimate_moment_times
from jaxino.diagnostics.moments import Diagnostics, Moments, compute_diagnostics
from jaxino.errors import InputError, JaxinoError
from jaxino.runtime import arguments, export, plotting
from jaxino.runtime.draws import FEW_CHAINS, DrawBlock, DrawBuffer
from jaxino.runtime.sampler import Sampler
from jaxino.utils.pytrees import PositionSpec

_SHOWN_ROWS, _SHOWN_CYCLES = 40, 20
_MAX_COPY_THREADS = 16  # OpenBLAS supports a limited number of concurrent callers
_STATISTICS = "mean", "sd", "mcse", "ess", "rhat"


class _MissingSamplerError(JaxinoError, AttributeError):
    """Callers may catch either."""


class _Text(str):
    """A string that a prompt or a notebook shows as it is."""

    def __repr__(self) -> str:
        return str(self)


def assemble_draws(sampler: Sampler, blocks: list[DrawBlock], is_exact: bool = True) -> np.ndarray:
    """Copy the draws to the host, and join them in the user's coordinates.

    Unless `is_exact`, they may keep the rounding error of the working dtype.
    """
    fetched, domain = map_in_threads(DrawBlock.fetch_draws, blocks), sampler.build_float64_domain()
    shard_size, _, dimension = fetched[0][0].shape
    draw_count = sum(block.draw_count for block in blocks)
    shape = shard_size * len(fetched[0]), draw_count, sampler.position_spec.size
    draws = np.empty(shape, np.float64 if domain.has_transform else fetched[0][0].dtype)
    transform = domain.build_exact_transform() if is_exact else domain.transform_to_user
    step = max(2**17 // draws[0].size, 1)  # so many chains stay in the cache

    def fill_rows(share: Any) -> None:
        for shard, first in share:
            parts = [shards[shard][first : first + step] for shards in fetched]
            points = np.concatenate(parts, 1, dtype=draws.dtype).reshape(-1, dimension)
            rows = draws[shard * shard_size + first :].reshape(-1, shape[2])
            rows[: len(points)] = transform(points)

    starts = list(itertools.product(range(len(fetched[0])), range(0, shard_size, step)))
    map_in_threads(fill_rows, itertools.batched(starts, math.ceil(len(starts) / _MAX_COPY_THREADS)))
    return draws


def _compute_statistics(draws: np.ndarray) -> np.ndarray:
    """Return a row for each of `_STATISTICS`, from `draws` of shape (chain, draw, column)."""
    chain_count, draw_count, column_count = draws.shape
    mean, sd, ess = np.empty((3, column_count))
    sums = np.empty((3, column_count, chain_count), np.float32)
    step = max(2**17 // (chain_count * draw_count), 1)

    @np.errstate(all="ignore")  # a column may be infinite or NaN
    def reduce_columns(first: int) -> None:
        columns = slice(first, first + step)
        series = draws[..., columns].transpose(2, 0, 1).astype(float, order="C")
        origin = np.nan_to_num(series[:, 0, 0], posinf=0, neginf=0)
        series -= origin[:, None, None]  # so that the sd of a constant is exactly 0
        shift = series.mean((1, 2))
        series -= shift[:, None, None]
        mean[columns], sd[columns] = origin + shift, np.sqrt((series**2).mean((1, 2)))
        series /= sd[columns, None, None]
        squares = series**2
        sums[:, columns] = [power.sum(-1) for power in (series, squares, squares**2)]
        if chain_count < FEW_CHAINS and draw_count > 1:
            times = estimate_moment_times(series.transpose(1, 2, 0))[0]
            ess[columns] = chain_count * draw_count / times

    map_in_threads(reduce_columns, range(0, column_count, step))
    moments = jax.device_get(reduce_moments([sums], [sums], np.full(2, draw_count, np.int32)))
    found = compute_diagnostics(Moments(*moments.astype(float)), chain_count)
    ess, rhat = ess if chain_count < FEW_CHAINS else found.ess[:column_count], found.rhat
    ess, rhat = np.where((sd > 0) & (draw_count > 1), [ess, rhat.reshape(2, -1).max(0)], np.nan)
    exact = 0, chain_count * draw_count, 1
    with np.errstate(divide="ignore"):
        pairs = zip(exact, (sd / np.sqrt(ess), ess, rhat), strict=True)
    return np.stack([mean, sd, *(np.where(sd == 0, *pair) for pair in pairs)])


@dataclasses.dataclass(frozen=True, repr=False, eq=False)
class Result:
    """Draws and their statistics, as NumPy arrays arranged like x0.

    Attributes:
        draws: With leading axes (chain, draw).
        mean, sd: Over all draws.
        mcse: The standard error of `mean`.
        ess: The effective sample size for `mean`; the number of draws for a fixed variable.
        rhat: Nested R-hat, the worse of each coordinate's and its square's; 1 for a fixed variable.
        converged: False only on the partial result that an exception carries.
        trials, capped, nans: Totals after warm-up: trials, rejected steps, and trials at
            which V was NaN or -inf, which count as outside the domain.
        sampler: The chains where they stopped. Pass it to `sample` or call its `run` for more.
            A pickle leaves it out if V or the domain is a function.
        cycle_names: For a flux model, the fluxes that are in internal cycles and are not fixed.
    """

    draws: Any
    mean: Any
    sd: Any
    mcse: Any
    ess: Any
    rhat: Any
    converged: bool
    trials: int
    capped: int
    nans: int
    sampler: Sampler
    _names: tuple[str, ...] | None = None
    _is_fixed: Any = False  # for each coordinate: whether the polytope allows it only one value
    cycle_names: tuple[str, ...] = ()
    _is_derived: Any = False  # for each coordinate: whether `_add_variables` added it

    @classmethod
    def from_buffer(
        cls, sampler: Sampler, buffer: DrawBuffer, passed: Diagnostics | None = None
    ) -> Self:
        """Return the converged result of the diagnostics `passed`, or else the partial result."""
        if buffer.draw_count < 2:
            return cls.from_positions(sampler)
        found = passed or compute_diagnostics(buffer.reduce_moments()[0], sampler.num_chains)
        size, preconditioner = sampler.position_spec.size, sampler.build_float64_preconditioner()
        # Through the whitened coordinates, so that the mean satisfies the equalities.
        shift = preconditioner.apply_factor(found.mean[size : size + len(preconditioner.mean)])
        [mean] = sampler.build_float64_domain().build_exact_transform()(
            (preconditioner.mean + shift)[None]
        )
        sd, ess = (
            sampler.compute_user_moments()[1] * np.sqrt(found.variance[:size]),
            found.ess[:size],
        )
        rhat = found.rhat.reshape(2, -1)[:, :size].max(0)
        mcse = np.divide(sd, np.sqrt(ess), out=np.full(size, np.inf), where=ess > 0)
        draws = assemble_draws(sampler, buffer.list_blocks())
        statistics = mean, sd, mcse, ess, rhat
        return cls._from_arrays(sampler, draws, statistics, passed is not None, buffer.totals)

    @classmethod
    def from_positions(cls, sampler: Sampler) -> Self:
        """Return the chains' present positions as one draw each, without diagnostics."""
        draws = assemble_draws(sampler, [DrawBlock([sampler.chains.position.T[:, None]], 1)])
        unknown = np.full(sampler.position_spec.size, np.nan)
        statistics = draws.mean((0, 1)), draws.std((0, 1)), unknown, unknown, unknown
        return cls._from_arrays(sampler, draws, statistics, False, (0, 0, 0))

    @classmethod
    def _from_arrays(
        cls, sampler: Sampler, draws: np.ndarray, statistics: tuple, converged: bool, totals: Any
    ) -> Self:
        is_fixed = sampler.target.domain.has_transform and sampler.compute_user_moments()[1] == 0
        exact = draws[0, 0], 0, 0, math.prod(draws.shape[:2]), 1
        columns = (np.where(is_fixed, *pair) for pair in zip(exact, statistics, strict=True))
        arrays = map(sampler.position_spec.unravel, (draws, *columns))
        fields: Any = *arrays, converged, *map(int, totals), sampler, sampler.names, is_fixed
        fixed_names = set(itertools.compress(sampler.names or (), np.atleast_1d(is_fixed)))
        result = cls(
            *fields, tuple(name for name in sampler.cycle_names if name not in fixed_names)
        )  # type: ignore[call-arg]
        if sampler.target.density is None:
            del vars(result)["sampler"]
        return result

    def _add_variables(self, draws: dict[str, np.ndarray]) -> Self:
        """Return a result that also has these functions of the draws, with their statistics.

        The position must be a dict of arrays. Its keys replace the polytope's names as labels.
        """
        result = copy.copy(self)
        fields: dict[str, Any] = vars(result)
        fields["_names"] = None
        if not draws:
            return result
        added = PositionSpec.from_position({name: array[0, 0] for name, array in draws.items()})
        statistics = map(added.unravel, _compute_statistics(added.ravel(draws, None)))
        for field, values in zip(("draws", *_STATISTICS), (draws, *statistics), strict=True):
            fields[field] = dict(sorted((fields[field] | values).items()))
        is_fixed = self._spec.unravel(np.broadcast_to(self._is_fixed, self._spec.size))
        is_fixed |= {name: result.sd[name] == 0 for name in draws}
        is_derived = {name: np.full(np.shape(sd), name in draws) for name, sd in result.sd.items()}
        fields["_is_fixed"] = result._spec.ravel(is_fixed, bool)
        fields["_is_derived"] = result._spec.ravel(is_derived, bool)
        return result

    def __getstate__(self) -> dict[str, Any]:
        state = dict(vars(self))
        if "sampler" in state and not self.sampler.target.density.is_reparameterized:
            del state["sampler"]  # it holds a traced V
        return state

    def __copy__(self) -> Self:
        result = object.__new__(type(self))
        vars(result).update(vars(self))
        return result

    def __deepcopy__(self, memo: dict) -> Self:
        result = copy.copy(self)
        vars(result).update(copy.deepcopy(vars(self), memo))
        return result

    if not TYPE_CHECKING:  # which would accept every attribute

        def __getattr__(self, name: str) -> Any:
            if name != "sampler":
                return object.__getattribute__(self, name)
            raise _MissingSamplerError(
                "This Result has no sampler, because it was pickled or read from a checkpoint "
                "without V. Call jaxino.save(path, result.sampler) before pickling, or pass "
                "checkpoint=path to sample; jaxino.load(path, V) then returns the sampler."
            )

    @property
    def _spec(self) -> PositionSpec:
        return PositionSpec.from_position(self.mean)

    @property
    def labels(self) -> list[str]:
        """A name for each coordinate: the polytope's names, or paths in x0."""
        return list(self._names or self._spec.list_labels())

    def to_arviz(self) -> Any:
        """The draws as the posterior group of an `xarray.DataTree`.

        Each array of x0 is a variable. A polytope's names label the axis of a vector.
        """
        return export.to_arviz(self.draws, self._spec, self._names)

    def _select_draws(self, num_draws: Any) -> tuple[np.ndarray, np.ndarray]:
        """Return the chain and the draw index of so many draws, spread as widely as possible."""
        count, spec = arguments.read_count(num_draws, "num_draws"), self._spec
        chain_count, draw_count = spec.structure.flatten_up_to(self.draws)[0].shape[:2]
        # The chains are independent even in a partial result, whose ESS is unknown.
        ess = np.where(self._is_derived, np.inf, spec.ravel(self.ess, float))
        available = np.clip(np.nan_to_num(ess.min()), chain_count, chain_count * draw_count)
        if count > available:
            raise InputError(
                f"num_draws is {count:,}, but this result has only {int(available):,} effective "
                f"draws. Call sample with ess={count}, or use .draws for all the correlated ones."
            )
        rounds, chains = np.divmod(np.arange(count), chain_count)
        return chains, draw_count - 1 - rounds * draw_count // (rounds[-1] + 1)

    def get_draws(self, num_draws: int) -> Any:
        """Exactly so many nearly independent draws, like x0 with one leading axis."""
        indices = self._select_draws(num_draws)
        return jax.tree.map(lambda draws: draws[indices], self.draws)

    def compute_quantiles(self, q: Any) -> Any:
        """Each coordinate's quantiles over all draws: like x0, with leading axes like `q`."""
        levels = np.asarray(q)
        if levels.dtype.kind not in "iuf" or not np.all((levels >= 0) & (levels <= 1)):
            raise InputError(f"q must hold probabilities from 0 to 1, such as 0.05, not {q!r}.")
        numeric = jax.tree.map(lambda a: a.view(np.uint8) if a.dtype == bool else a, self.draws)
        return jax.tree.map(lambda draws: np.quantile(draws, levels, (0, 1)), numeric)

    def plot_marginals(self, names: Any = None, reference: "Result | None" = None) -> Any:
        """A matplotlib figure with a histogram for each of `names`, overlaid with `reference`'s.

        The default is the first 12 variables that are not fixed.
        """
        return plotting.plot_marginals(self, names, reference)

    def to_pandas(self, num_draws: int | None = None) -> Any:
        """A `DataFrame` with a row for each (chain, draw), and a column for each of `labels`.

        With `num_draws`, the rows are those of `get_draws`.
        """
        indices = None if num_draws is None else self._select_draws(num_draws)
        return export.to_pandas(self.draws, self._spec, self.labels, indices)

    def _build_table(self, max_rows: int | None) -> tuple[list[list[str]], list[str]]:
        """Return the rows of cells, of which the first is the header, and the lines below them."""
        spec = self._spec
        is_fixed = np.broadcast_to(self._is_fixed, spec.size)
        formats = {"mean": ".5g", "sd": ".4g", "mcse": ".2g", "ess": ",.0f", "rhat": ".3f"}
        columns = {name: spec.ravel(getattr(self, name), float) for name in formats}
        labels = [label if label.isprintable() else repr(label) for label in self.labels[:max_rows]]
        rows, lines = [["", *formats]], []
        for row, label in enumerate(labels):
            cells = [f"{columns[name][row]:{form}}" for name, form in formats.items()]
            rows.append([label, *cells[:3], *(["fixed"] * 2 if is_fixed[row] else cells[3:])])
        if len(labels) < spec.size:
            lines.append(f"... and {spec.size - len(labels):,} more; see .summary()")
        chains, draws = spec.structure.flatten_up_to(self.draws)[0].shape[:2]
        outcome = "the domain is a single point"
        if (is_tested := ~(is_fixed | self._is_derived)).any():
            ess, rhat = columns["ess"][is_tested].min(), columns["rhat"][is_tested].max()
            outcome = f"lowest ESS {ess:,.0f}; highest R-hat {rhat:.3f}"
        lines.append(f"{chains:,} chains x {draws:,} draws; {outcome}")
        if self.nans:
            lines.append(
                f"V was NaN at {self.nans:,} of {self.trials:,} trials, which count as outside."
            )
        if self.cycle_names:
            names = [name if name.isprintable() else repr(name) for name in self.cycle_names]
            names[_SHOWN_CYCLES:] = [f"and {len(names) - _SHOWN_CYCLES:,} more in .cycle_names"] * (
                len(names) > _SHOWN_CYCLES
            )
            lines.append(
                "These fluxes are in internal cycles, so their range reflects their bounds and "
                f"not the uptake: {', '.join(names)}. Bound them, or remove the cycles."
            )
        if not self.converged:
            lines.append("NOT CONVERGED: this partial result has not passed the diagnostics.")
        return rows, lines

    def summary(self, max_rows: int | None = None) -> str:
        """A table of each coordinate's statistics, cut to `max_rows` if that is given."""
        rows, notes = self._build_table(max_rows)
        width = max(len(label) for label, *_ in rows)
        lines = [label.ljust(width) + "".join(f"{c:>12}" for c in cells) for label, *cells in rows]
        return _Text("\n".join(lines + notes))

    def _repr_html_(self) -> str:
        def build_row(tag: str, cells: list[str]) -> str:
            return f"<tr>{''.join(f'<{tag}>{html.escape(cell)}</{tag}>' for cell in cells)}</tr>"

        (header, *rows), notes = self._build_table(_SHOWN_ROWS)
        table = build_row("th", header) + "".join(build_row("td", row) for row in rows)
        paragraphs = "".join(f"<p>{html.escape(note)}</p>" for note in notes)
        # The classes stop a notebook from typesetting a name that has dollar signs.
        return (
            f'<div class="tex2jax_ignore mathjax_ignore"><table>{table}</table>{paragraphs}</div>'
        )

    def __repr__(self) -> str:
        return str(self.summary(_SHOWN_ROWS))
