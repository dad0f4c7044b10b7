"""The comparison of two results by variable name."""

from typing import Any

import numpy as np

from jaxino.errors import InputError
from jaxino.runtime.columns import read_columns
from jaxino.runtime.host import import_package


def compare_results(result: Any, other: Any) -> Any:
    """Compare two independent runs, as a `DataFrame` with a row for each variable that both have.

    Its columns are `mean` and `other_mean`; `shift`, which is their difference; its `stderr`; and
    `shift_in_sd`, in units of the root mean square of the two standard deviations. With thousands
    of draws almost any shift exceeds its standard error, so judge its size by the last column.
    """
    pandas, other_labels = import_package("pandas", "compare_results"), getattr(other, "labels", ())
    shared = set(other_labels)
    if not (names := [name for name in getattr(result, "labels", ()) if name in shared]):
        raise InputError(
            "compare_results needs two results of sample with a variable name in common. Name the "
            "variables alike, with Polytope(names=...) or the keys of x0."
        )
    means, errors, sds = (
        [read_columns(each, field, names) for each in (result, other)]
        for field in ("mean", "mcse", "sd")
    )
    shift, pooled_sd = means[0] - means[1], np.hypot(*sds) / 2**0.5
    with np.errstate(divide="ignore", invalid="ignore"):  # a variable may be fixed in both
        is_equal = (pooled_sd == 0) & (abs(shift) <= 1e-9 * abs(means[0]))
        size = np.where(is_equal, 0, shift / pooled_sd)
    columns = {"mean": means[0], "other_mean": means[1], "shift": shift}
    return pandas.DataFrame(columns | {"stderr": np.hypot(*errors), "shift_in_sd": size}, names)
