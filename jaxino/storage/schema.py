"""What a consistent file holds. A failed check raises `ValueError` with the cause."""

import math
from typing import Any

import numpy as np

from jaxino.storage import file_keys
from jaxino.utils.pytrees import PositionSpec

# Each array's kind of dtype, and a letter for each axis; equal letters have equal lengths.
# c: chains, d: dimension, n: variables, m: inequalities, t: test functions, k: kernels,
# b and s: blocks of directions and their rank, 2 and 3: themselves. The other letters are
# for a sparse polytope.
_SAMPLER = {
    "chains.value": "f c",
    "chains.position": "f dc",
    "chains.headroom": "f c",
    "chains.ids": "u c",
    "clock.cycles": "u ",
    "clock.steps": "u k",
    "tuning.counts": "f k",
    "tuning.value_centre": "f ",
    "tuning.value_spread": "f ",
}
_ENSEMBLE = {
    "tuning.frame.mean": "f d",
    "tuning.frame.factor": "f dd",
    "tuning.frame.inverse": "f dd",
    "tuning.step_sizes": "f 3",
    "tuning.use_axes": "b ",
    "tuning.freedom": "f ",
    "tuning.max_bounces": "i ",
}
_SPLIT_HMC = {
    "split_hmc.step_size": "f ",
    "split_hmc.duration": "f ",
    "split_hmc.max_kicks": "i ",
    "split_hmc.max_reflections": "i ",
}
_LOW_RANK = {
    "low_rank.mean": "f d",
    "low_rank.scales": "f d",
    "low_rank.directions": "f bsd",
    "low_rank.stretches": "f bs",
    "low_rank.block_count": "i ",
}
_SPARSE = {f"sparse.{name}": "f d" for name in ("leverages", "offsets", "widths")} | {
    "sparse.gram": "f gg",
    "sparse.shift": "f n",
    "sparse.coefficients": "f n",
    "sparse.groups": "i v",
    "sparse.table_bits": "u vw",
    "sparse.equation_bits": "u y",
    "sparse.equation_indices": "i 2z",
}
_BOX = {"box.lower": "f d", "box.upper": "f d"}
_POLYTOPE = {
    "walls.normals": "f md",
    "walls.offsets": "f m",
    "walls.facets": "i f",
    "chart.shift": "f n",
    "chart.basis": "f nd",
    "chart.axes": "f dd",
}
_EXACT_TRANSFORM = {"exact_chart": "f ne"}
_RESIDUAL = {"chart.residue": "f n"}
_TEST_POINTS = {"landmarks.points": "f pd", "landmarks.inside": "b p"}
_QUADRATIC = {"tuning.quadric.curvature": "f dd", "tuning.quadric.slope": "f d"}
_PROPOSAL = {f"proposal.{name}": "f dd" for name in ("rows", "slopes", "matrix", "inverse")}
_PROPOSAL |= {f"proposal.{name}": "f d" for name in ("shift", "scale", "origin")}
_PROPOSAL |= {"proposal.bounds": "f 3d"}
_AXIS_ROWS = {"walls.touched": "i da"}
_POSITIVE = {"tuning.step_sizes", "tuning.freedom", "tuning.value_spread", "split_hmc.step_size"}
_POSITIVE |= {"split_hmc.duration", "split_hmc.max_kicks", "low_rank.scales", "low_rank.stretches"}
_POSITIVE |= {"proposal.scale"}
# No equation remains if each equality fixes a variable.
_MAY_BE_EMPTY = {"sparse.equation_bits", "sparse.equation_indices"}


def _require(is_valid: Any, cause: str) -> None:
    if not is_valid:
        raise ValueError(cause)


def _is_count(value: Any, minimum: int = 0) -> bool:
    return type(value) is int and value >= minimum


def _are_counts(values: Any, minimum: int = 0) -> bool:
    return type(values) is list and all(_is_count(value, minimum) for value in values)


def _is_digest(value: Any) -> bool:
    return value is None or type(value) is str


_HEADER_RULES = {
    "method": lambda value: value in file_keys.METHODS,
    "max_trials": lambda value: _is_count(value, 1),
    **dict.fromkeys(("check_convexity", "uniform", "charted"), lambda value: type(value) is bool),
    **dict.fromkeys(("args", "polytope"), _is_digest),
}
_RUN_RULES = {
    "key": _are_counts,
    "origin": _is_digest,
    "thin": lambda value: _is_count(value, 1),
    **dict.fromkeys(("cycles", "pairs", "holes"), _is_count),
    "goals": lambda value: _are_counts(value, 1) and value,
    "totals": lambda value: _are_counts(value) and len(value) == 3,
}


def _check_entries(entries: dict[str, Any], rules: dict[str, Any]) -> None:
    for name, is_valid in rules.items():
        _require(name in entries, f"its header lacks {name!r}")
        _require(is_valid(entries[name]), f"its header has {name}={entries[name]!r}")


def _check_arrays(arrays: file_keys.Arrays, layout: dict[str, str], sizes: dict[str, int]) -> None:
    """Add the length of each new axis to `sizes`."""
    for name, description in layout.items():
        _require(name in arrays, f"it lacks the array {name}")
        (kind, axes), array = description.split(" "), arrays[name]
        is_valid = array.dtype.kind == kind and (kind == "b" or array.itemsize in (4, 8))
        _require(is_valid and array.dtype.isnative, f"{name} has dtype {array.dtype}")
        has_valid_size = array.size or name in _MAY_BE_EMPTY
        _require(array.ndim == len(axes) and has_valid_size, f"{name} has shape {array.shape}")
        expected = tuple(map(sizes.setdefault, axes, array.shape))
        _require(array.shape == expected, f"{name} has shape {array.shape}, not {expected}")
        is_number = ~np.isnan(array) if name in _BOX else np.isfinite(array)
        _require(is_number.all(), f"{name} holds NaN or infinity")


def _count_variables(position: dict[str, Any]) -> int:
    shapes = [shape for _, shape in position["arrays"]]
    _require(all(map(_are_counts, shapes)), f"its position has the shapes {shapes}")
    try:
        spec = PositionSpec.from_position(file_keys.build_example(position["containers"]))
        is_consistent = file_keys.describe_position(spec)["arrays"] == position["arrays"]
    except file_keys.UnknownContainerError:
        is_consistent = True
    except (TypeError, ValueError, LookupError, AttributeError):
        is_consistent = False
    _require(is_consistent, f"its position has the shapes {shapes} in {position['containers']}")
    return sum(map(math.prod, shapes))


def _check_values(arrays: file_keys.Arrays, sizes: dict[str, int]) -> None:
    for name in sorted(_POSITIVE & arrays.keys()):
        _require((arrays[name] > 0).all(), f"{name} is not positive")
    _require((arrays["tuning.counts"] >= 0).all(), "tuning.counts is negative")
    _require(len(np.unique(arrays["chains.ids"])) == sizes["c"], "chains.ids has duplicates")
    for name in {"walls.facets", "walls.touched"} & arrays.keys():
        is_in_range = 0 <= arrays[name].min() <= arrays[name].max() < sizes["m"]
        _require(is_in_range, f"{name} has an index out of range")
    if "sparse.gram" in arrays:
        limits = {"sparse.groups": sizes["d"], "sparse.equation_indices": sizes["v"]}
        is_in_range = all(
            ((arrays[name] >= 0) & (arrays[name] < limit)).all() for name, limit in limits.items()
        )
        is_in_range &= (
            sizes["g"] >= sizes["d"] and sizes["v"] >= sizes["n"] and sizes["y"] == 2 * sizes["z"]
        )
        _require(is_in_range, "the arrays sparse.* do not fit each other")
    if "low_rank.mean" in arrays:
        rows = arrays["low_rank.directions"][arrays["low_rank.stretches"] != 1]
        is_orthonormal = np.allclose(rows @ rows.T, np.eye(len(rows)), atol=1e-3)
        _require(is_orthonormal, "low_rank.directions are not orthonormal")
        is_in_range = 0 <= arrays["low_rank.block_count"] <= sizes["b"]
        _require(is_in_range, "low_rank.block_count is out of range")
    else:
        factor, inverse = (arrays[f"tuning.frame.{n}"].astype(float) for n in ("factor", "inverse"))
        error, magnitude = abs(inverse @ factor.sum(1) - 1), abs(inverse) @ abs(factor).sum(1)
        is_inverse = (error <= 0.01 * magnitude).all()
        _require(is_inverse, "tuning.frame.inverse does not invert the factor")
    if "exact_chart" in arrays:
        rounded = np.column_stack([arrays["chart.shift"], arrays["chart.basis"]])
        is_close = np.allclose(arrays["exact_chart"], rounded, 1e-6, 1e-36)
        _require(is_close and arrays["exact_chart"].itemsize == 8, "exact_chart and chart.* differ")


def _check_stages(run: dict[str, Any], arrays: file_keys.Arrays, sizes: dict[str, int]) -> set[str]:
    """Return the names of the stages' arrays. Only the last stage may be incomplete."""
    _check_entries(run, _RUN_RULES)
    names: set[str] = set()
    draw_count = 0
    for index, required in enumerate(run["goals"]):
        draws, is_last = f"stage{index}.draws", index == len(run["goals"]) - 1
        layout = {draws: "f crd", f"stage{index}.powers": "f 3tc"}
        if not is_last or layout.keys() & arrays.keys():
            _check_arrays(arrays, layout, sizes | ({} if is_last else {"r": required}))
            _require(arrays[draws].shape[1] <= required, f"{draws} has over {required} draws")
            names |= layout.keys()
            draw_count += arrays[draws].shape[1]
    _require(draw_count <= run["cycles"], f"it has {draw_count} draws of {run['cycles']} cycles")
    return names


def check_contents(header: dict[str, Any], arrays: file_keys.Arrays) -> None:
    _check_entries(header, _HEADER_RULES)
    has_few_chains = bool(_LOW_RANK.keys() & arrays.keys())
    uses_gradient = has_few_chains or bool(_SPLIT_HMC.keys() & arrays.keys())
    common = _SAMPLER | (_LOW_RANK if has_few_chains else _ENSEMBLE)
    common |= _SPLIT_HMC if uses_gradient else {}
    common |= _BOX if has_few_chains and _BOX.keys() & arrays.keys() else {}
    is_sparse = has_few_chains and bool(_SPARSE.keys() & arrays.keys())
    domain = _SPARSE if is_sparse else _POLYTOPE | _EXACT_TRANSFORM if header["charted"] else {}
    layout = common | domain | ({} if header["charted"] else _TEST_POINTS)
    for group in (_POLYTOPE, _EXACT_TRANSFORM, _RESIDUAL, _QUADRATIC, _AXIS_ROWS, _PROPOSAL):
        if group.keys() & arrays.keys():
            layout |= _POLYTOPE | group
    sizes = {
        "k": 1 if has_few_chains else 2 + uses_gradient,
        "2": 2,
        "3": 3,
        "w": 10,
        "n": _count_variables(header["position"]),
    }
    _check_arrays(arrays, common, sizes)
    is_consistent = "chart.basis" in layout or is_sparse or sizes["d"] == sizes["n"]
    _require(is_consistent, f"its position's shapes hold {sizes['n']} numbers, not {sizes['d']}")
    sizes |= {"e": sizes["d"] + 1, "t": sizes["n"] + sizes["d"] + 1}
    _check_arrays(arrays, layout, sizes)
    _check_values(arrays, sizes)
    stages = _check_stages(header["run"], arrays, sizes) if "run" in header else set()
    unexpected = sorted(arrays.keys() - layout.keys() - stages)
    _require(not unexpected, f"its header does not account for {unexpected}")
    for name, array in arrays.items():
        if name.endswith((".position", ".headroom", ".draws")):
            _require(array.dtype == arrays["chains.value"].dtype, f"{name} has dtype {array.dtype}")
