"""Figures of a result's marginals. matplotlib is imported only on request."""

import math
from typing import Any

import numpy as np

from jaxino.errors import InputError
from jaxino.runtime.columns import read_columns
from jaxino.runtime.host import import_package

_DEFAULT_PANELS, _MAX_PANELS, _MAX_COLUMNS, _BIN_COUNT = 12, 100, 4, 40
_MIN_RELATIVE_RANGE = 1e-12  # float64 cannot divide a much smaller range into bins


def plot_marginals(result: Any, names: Any, reference: Any) -> Any:
    """As `Result.plot_marginals`."""
    import_package("matplotlib", "plot_marginals")
    from matplotlib import pyplot

    runs = {"result": result} | ({} if reference is None else {"reference": reference})
    names = _select_names(result, names)
    draws = {label: read_columns(run, "draws", names) for label, run in runs.items()}
    row_count = math.ceil(len(names) / _MAX_COLUMNS)
    column_count = math.ceil(len(names) / row_count)
    size = 3 * column_count, 2.2 * row_count
    figure = pyplot.figure(figsize=size, layout="constrained")
    spacing = {"wspace": 0.06, "hspace": 0.08}
    grid = figure.subplots(row_count, column_count, squeeze=False, gridspec_kw=spacing)
    for index, (name, axes) in enumerate(zip(names, grid.flat, strict=False)):
        for run_index, (label, values) in enumerate(draws.items()):
            _draw_marginal(axes, values[..., index].ravel(), f"C{run_index}", label)
        axes.set_title(name, parse_math=False)
        axes.set(yticks=[], ylim=(0, 1.05 if reference is None else 1.45))  # room for the legend
        axes.locator_params("x", nbins=5)
    for axes in grid[:, 0]:
        axes.set_ylabel("density / peak")
    for axes in grid.flat[len(names) :]:
        axes.remove()
    if reference is not None:
        # Unlike a figure's legend, this one is replaced by a call of `legend` with other labels.
        grid[0, 0].legend()
    return figure


def _select_names(result: Any, names: Any) -> list[str]:
    if names is None:
        is_free = read_columns(result, "sd", result.labels) > 0
        names = np.array(result.labels, object)[is_free | ~is_free.any()][:_DEFAULT_PANELS]
    names = list(names) if np.iterable(names) and not isinstance(names, str) else [names]
    if not 1 <= len(names) <= _MAX_PANELS:
        raise InputError(f"names must list 1 to {_MAX_PANELS} variables, not {len(names):,}.")
    return names


def _draw_marginal(axes: Any, values: np.ndarray, color: str, label: str) -> None:
    """Draw a histogram of height 1, so that a narrow marginal does not flatten a wide one."""
    if np.ptp(values) <= _MIN_RELATIVE_RANGE * abs(values).max():
        axes.plot([values[0]] * 2, [0, 1], "o-", markevery=[1], color=color, label=label)
        return
    counts, edges = np.histogram(values, _BIN_COUNT)
    # The outline keeps a histogram visible if it is narrower than a pixel, or behind the other.
    style = {"facecolor": (color, 0.35), "edgecolor": color, "linewidth": 1.2}
    axes.stairs(counts / counts.max(), edges, fill=True, label=label, **style)
