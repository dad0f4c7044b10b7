"""Potentials whose form jaxino can use: it rounds a polytope to them and checks their mass."""

import math
from contextlib import suppress
from typing import Any, Self

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.flatten_util import ravel_pytree

from jaxino.errors import InputError
from jaxino.geometry import labels as labelling
from jaxino.geometry.constraints import EPSILON
from jaxino.geometry.labels import Labels, get_labels
from jaxino.geometry.precision import estimate_relative_errors, get_epsilon
from jaxino.protocols import Density
from jaxino.utils.algebra import AffineTransform, QuadraticForm
from jaxino.utils.arrays import convert_to_arrays, enable_full_precision, get_namespace, is_traced
from jaxino.utils.pytrees import PositionSpec, pytree_dataclass


@pytree_dataclass
class QuadraticDensity(Density):
    """A quadratic V in the chains' coordinates, less its value at their origin; None is V = 0."""

    form: QuadraticForm | None
    is_reparameterized, args = True, ()

    @property
    def is_uniform(self) -> bool:  # type: ignore[override]
        return self.form is None

    def compute_potential(self, position: Array) -> Array:
        form = self.form
        return jnp.zeros((), position.dtype) if form is None else form.compute_value(position)

    def get_quadratic_form(self) -> QuadraticForm | None:
        return self.form

    def estimate_cost(self) -> tuple[float, int]:
        if self.form is None:
            return 0.0, 1
        rank, dimension = self.form.precision_factor.shape
        return 0.06 * ((rank + 1) * (1 + dimension / 3) + rank + 3), rank


@enable_full_precision()
def reparameterize_form(form: QuadraticForm, transform: AffineTransform, dtype: Any) -> Any:
    """Return `form(transform(u))` less its value at u = 0, computed in float64 unless traced."""
    factor = form.precision_factor @ transform.basis
    if not is_traced(factor):  # equalities may have left more rows than are needed
        factor = np.linalg.qr(factor, mode="r")
    gradient = form.compute_gradient(transform.shift) @ transform.basis
    return QuadraticForm(factor.astype(dtype), None, gradient.astype(dtype))


def _read_array(values: Any, label: str) -> Any:
    """A copy in float64, unless it is traced."""
    if hasattr(values, "to_numpy"):
        values = values.to_numpy()
    if isinstance(values, dict | set | str) or callable(values):
        raise InputError(
            f"{label} must be an array, not a {type(values).__name__}. "
            "To label its entries, pass a pandas.Series."
        )
    values = convert_to_arrays(list(values) if isinstance(values, tuple) else values, label)
    if is_traced(values):
        return jnp.asarray(values, float)
    values = np.array(values, np.float64)
    if not np.isfinite(values).all():
        raise InputError(f"{label} holds NaN or infinity; every entry must be finite.")
    return values


def _read_vector(values: Any, label: str) -> tuple[Any, Labels]:
    """Return the vector, and its labels if it is a Series or one row or column of a DataFrame."""
    values = labelling.convert_to_pandas(values)
    labels = get_labels(values, "columns" if len(getattr(values, "columns", ())) > 1 else "index")
    values = _read_array(values, label)
    if values.size != max(values.shape, default=1) or values.size == 0:
        raise InputError(f"{label} must be a vector, but has shape {values.shape}.")
    return values.reshape(-1), labels


def _compute_cholesky(matrix: Any, is_covariance: bool, epsilon: float) -> Any:
    """The lower factor, or its diagonal. A traced matrix gives NaN if it is invalid."""
    if is_traced(matrix):
        return jnp.linalg.cholesky(matrix) if matrix.ndim == 2 else jnp.sqrt(matrix)
    if matrix.ndim == 1:
        if matrix.min() <= 0:
            raise _build_indefinite_error(matrix.min(), is_covariance)
        return np.sqrt(matrix)
    scale, asymmetry = np.sqrt(np.abs(np.diag(matrix))), np.abs(matrix - matrix.T)
    tolerance, relative_scale = 1e-4, np.outer(scale, scale)
    is_inexact = asymmetry.any() and estimate_relative_errors(matrix, epsilon).any()
    # A posterior covariance is a difference, so its error is relative to the larger prior one.
    if is_inexact and np.triu(matrix, 1).any() and np.tril(matrix, -1).any():
        tolerance, relative_scale = 1e-2, np.maximum(relative_scale, 0.1 * scale.max() ** 2)
    if (asymmetry > tolerance * relative_scale).any():
        raise InputError(
            f"The {'covariance' if is_covariance else 'precision'} is not symmetric. If it is a "
            "factor L, pass L @ L.T. If that is rounding error, compute it in float64."
        )
    symmetric = (matrix + matrix.T) / 2
    with suppress(np.linalg.LinAlgError):
        return np.linalg.cholesky(symmetric)
    values, vectors = np.linalg.eigh(symmetric)
    # The asymmetry measures the rounding error, which also decides the sign of small eigenvalues.
    noise = np.linalg.norm(matrix - matrix.T) if is_covariance else 0.0
    if not -4 * noise < values[0] or values[0] < -1e-2 * values[-1]:
        raise _build_indefinite_error(values[0], is_covariance)
    floor = max(-values[0] / 100, 100 * len(values) * EPSILON * values[-1])
    return np.linalg.cholesky(vectors * np.maximum(values, floor) @ vectors.T)


def _is_semidefinite(covariance: np.ndarray, epsilon: float) -> bool:
    if covariance.ndim == 1:
        return bool(covariance.min() >= 0)
    sd = np.sqrt(np.abs(np.diag(covariance)))
    scales, tolerance = np.outer(sd, sd), 3 * math.sqrt(epsilon)
    if (abs(covariance) > 2 * scales).any() or (
        abs(covariance - covariance.T) > 1e-4 * scales
    ).any():
        return False
    return bool(np.linalg.eigvalsh(covariance / np.where(scales > 0, scales, 1))[0] > -tolerance)


def _build_indefinite_error(eigenvalue: float, is_covariance: bool) -> InputError:
    remedy = "If it is singular, write V as the function (x - mean) @ precision @ (x - mean) / 2."
    if is_covariance:
        remedy = (
            "If it is singular, let N = scipy.linalg.null_space(cov), pass cov + N @ N.T, and give "
            "the Polytope A_eq=N.T and b_eq=N.T @ mean."
        )
    return InputError(
        f"The {'covariance' if is_covariance else 'precision'} is not positive definite: its "
        f"smallest eigenvalue is {eigenvalue:.3g}. If that is rounding error, add a little to the "
        f"diagonal. {remedy}"
    )


def _append_zero(array: Any) -> Any:
    """Append a zero along the last axis."""
    return get_namespace(array).pad(array, [(0, 0)] * (array.ndim - 1) + [(0, 1)])


class QuadraticPotential:
    """V(x) = quadratic(x) + constant, for the flattened position x. `labels` name its entries."""

    _form: QuadraticForm  # A diagonal precision factor is stored as a vector.
    _covariance: Any = None  # As given to a Gaussian. If it is singular, `constant` is NaN.
    constant: Any
    labels: Labels = None

    @property
    def size(self) -> int:
        return len(self._form.centre)

    @property
    def quadratic(self) -> QuadraticForm:
        self._check_density()
        if (factor := self._form.precision_factor).ndim == 2:
            return self._form
        return self._form._replace(precision_factor=get_namespace(factor).diag(factor))

    def _check_density(self) -> None:
        if not is_traced(self.constant) and np.isnan(self.constant).any():
            raise _build_indefinite_error(0, is_covariance=True)

    def __call__(self, position: Any, *args: Any) -> Array:
        self._check_density()
        V = self
        if self.labels is not None:
            spec = PositionSpec.from_position(position)
            labels = get_labels(position) or labelling.get_position_labels(spec, self.labels)
            V = self.align_variables(labels, "the position")
        position = position.to_numpy() if hasattr(position, "to_numpy") else position
        (factor, centre, linear_term), x = V._form, ravel_pytree(position)[0]
        if factor.ndim == 2:
            return V._form.compute_value(x) + self.constant
        return jnp.sum((factor * (x - centre)) ** 2) / 2 + linear_term @ x + self.constant

    def align_variables(self, labels: Labels, target: str) -> Self:
        """Return an unlabelled copy with its variables in the order of `labels`, from `target`.

        If V names only some of `labels`, the copy is constant in the others.
        """
        source = f"the {type(self).__name__}"
        labels = labels or tuple(map(str, range(self.size)))
        if self.labels and self.size < len(labels) and not labelling.is_positional(self.labels):
            indices = labelling.find_subset_indices(self.labels, source, labels, target)
            form = QuadraticForm(*(_append_zero(part)[..., indices] for part in self.quadratic))
        else:
            order = labelling.find_order(self.labels, source, labels, target)
            form = self._form if order is None else self._reorder_form(order)
        return self.tree_unflatten(None, (form, self.constant, None))

    def is_symmetric(self, order: np.ndarray) -> bool:
        """Return whether V is known to be unchanged by permuting its variables by `order`."""
        if is_traced(self):
            return False
        forms = self._form, self._reorder_form(order)
        parts = [(F.T @ F if F.ndim == 2 else F, *rest) for F, *rest in forms]
        return all(np.allclose(a, b, 1e-9, 0) for a, b in zip(*parts, strict=True))

    def _reorder_form(self, order: np.ndarray) -> QuadraticForm:
        return QuadraticForm(*(part[..., order] for part in self._form))

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update({"_form" if key == "quadratic" else key: state[key] for key in state})

    def tree_flatten(self) -> tuple[tuple[QuadraticForm, Any, Any], Labels]:
        return (self._form, self.constant, self._covariance), self.labels

    @classmethod
    def tree_unflatten(cls, labels: Labels, leaves: tuple[QuadraticForm, Any, Any]) -> Self:
        new = object.__new__(cls)
        new._form, new.constant, new._covariance, new.labels = *leaves, labels
        return new


@jax.tree_util.register_pytree_node_class
class Gaussian(QuadraticPotential):
    """Minus the log density of a normal distribution, normalising constant included.

    Give either `cov` or `precision`: a matrix, a vector for its diagonal, or one number for all of
    the diagonal. Labelled input is aligned with the polytope's names, or else with x0. If it names
    only some of the variables, V is the normal density of those and is constant in the others.

    A singular `cov` has no density, so only `estimate_log_probability` and
    `step_truncated_gaussian` take it.

    >>> round(float(Gaussian([0.0], [[1.0]])(jnp.zeros(1))), 4)
    0.9189
    """

    def __init__(self, mean: Any, cov: Any = None, *, precision: Any = None) -> None:
        if (cov is None) == (precision is None):
            raise InputError("Give a Gaussian exactly one of cov and precision.")
        name, given = ("precision", precision) if cov is None else ("covariance", cov)
        mean, mean_labels = _read_vector(mean, "The mean")
        matrix = _read_array(given, f"The {name}")
        size = len(matrix) if matrix.ndim and len(mean) == 1 else len(mean)
        if matrix.shape not in ((), (size,), (size, size)):
            raise InputError(
                f"The {name} has shape {matrix.shape}, but the mean has {size} entries. "
                f"It must have shape ({size}, {size})."
            )
        axes = {f"the {name}'s {axis}": get_labels(given, axis) for axis in ("index", "columns")}
        sources = {"the mean": mean_labels if len(mean) == size else None} | axes
        target, labels = labelling.select_labels(sources)
        for axis, (source, axis_labels) in enumerate(axes.items()):
            # A table with labelled columns and default row labels has its rows in that order.
            if matrix.ndim == 2 and labelling.is_positional(axis_labels):
                axis_labels = list(axes.values())[1 - axis]
            matrix = labelling.align_axis(matrix, axis, axis_labels, source, labels, target)
        self.labels = labels
        xp = get_namespace(matrix)
        matrix = matrix if matrix.ndim else xp.broadcast_to(matrix, (size,))
        try:
            factor = _compute_cholesky(matrix, precision is None, get_epsilon(given))
        except InputError:
            if cov is None or not _is_semidefinite(matrix, get_epsilon(given)):
                raise
            factor = np.full(size, np.nan)
        if precision is None:
            is_repaired = xp is np and factor.ndim == 2 and (matrix != matrix.T).any()
            self._covariance = factor @ factor.T if is_repaired else matrix
            factor = (xp.linalg.inv(factor) if factor.ndim == 2 else 1 / factor).T
        mean = get_namespace(mean).broadcast_to(mean, (size,))
        self._form = QuadraticForm(factor.T, mean, np.zeros(size))
        diagonal = xp.diag(factor) if factor.ndim == 2 else factor
        self.constant = size * math.log(2 * math.pi) / 2 - xp.sum(xp.log(diagonal))

    def compute_moments(self) -> tuple[Any, Any]:
        """Return the mean, and the covariance as a matrix."""
        if (covariance := self._covariance) is None:
            factor = self.quadratic.precision_factor
            with enable_full_precision():
                root = get_namespace(factor).linalg.inv(factor)
                covariance = root @ root.T
        xp = get_namespace(covariance)
        return self._form.centre, covariance if covariance.ndim == 2 else xp.diag(covariance)


@jax.tree_util.register_pytree_node_class
class Linear(QuadraticPotential):
    """V(x) = c @ x, so the density falls exponentially along c.

    A Series is aligned by label, and c is 0 for the variables that it does not name.
    """

    def __init__(self, c: Any) -> None:
        c, labels = _read_vector(c, "c")
        self._form = QuadraticForm(np.zeros((0, len(c))), np.zeros(len(c)), c)
        self.constant, self.labels = 0.0, labels
