"""The polytopes that the benchmarks sample, as NumPy arrays. This module does not import JAX."""

from dataclasses import dataclass, field
from importlib import resources
from pathlib import Path

import numpy as np
from scipy import sparse

from benchmarks.report import is_installed

COBRA_MODELS = {"e_coli_core": "textbook", "iJO1366": "iJO1366"}


@dataclass(frozen=True)
class Problem:
    """The uniform distribution on a polytope, or N(0, covariance) restricted to it.

    `constraints` holds the keywords of `jaxino.Polytope`, always with `bounds`, of shape (n, 2).
    """

    constraints: dict
    covariance: np.ndarray | None = None
    names: list = field(default_factory=list)

    def build_potential(self):
        import jaxino

        if self.covariance is None:
            return None
        return jaxino.Gaussian(np.zeros(len(self.covariance)), self.covariance)

    def build_inequalities(self):
        """Return (A, b) of A x <= b, including the finite bounds."""
        lower, upper = self.constraints["bounds"].T
        identity = np.eye(len(lower))
        A = np.vstack([self.constraints.get("A_ub", identity[:0]), -identity, identity])
        b = np.concatenate([self.constraints.get("b_ub", []), -lower, upper])
        return A[np.isfinite(b)], b[np.isfinite(b)]


def build_constraints(variable_count, lower=-np.inf, upper=np.inf, **linear_constraints):
    bounds = np.column_stack([np.broadcast_to(bound, variable_count) for bound in (lower, upper)])
    return {"bounds": bounds.astype(float), **linear_constraints}


def build_rotation(dimension):
    return np.linalg.qr(np.random.default_rng(0).normal(size=(dimension, dimension)))[0]


def load_flux_model(name, directory):
    """Load S v = b with bounds on v from cobra or from `directory`. Return None if it is missing.

    A file NAME_raw.npz holds `lb`, `ub` and a dense `S`; NAME.npz holds `b` too, and S as CSR.
    """
    paths = (
        [] if directory is None else [directory / f"{name}{suffix}.npz" for suffix in ("_raw", "")]
    )
    names, b = [], None
    if name in COBRA_MODELS and is_installed("cobra"):
        import cobra

        path = resources.files("cobra") / "data" / f"{COBRA_MODELS[name]}.xml.gz"
        model = cobra.io.read_sbml_model(str(path))
        S = cobra.util.create_stoichiometric_matrix(model)
        lower, upper = np.array([reaction.bounds for reaction in model.reactions]).T
        names = [reaction.id for reaction in model.reactions]
    elif path := next(filter(Path.exists, paths), None):
        with np.load(path) as arrays:
            S, b, lower, upper = arrays.get("S"), arrays.get("b"), arrays["lb"], arrays["ub"]
            if S is None:
                parts = arrays["data"], arrays["indices"], arrays["indptr"]
                S = sparse.csr_array(parts, tuple(arrays["shape"]))
    else:
        return None
    linear_constraints = {
        "A_eq": S.astype(float),
        "b_eq": np.zeros(S.shape[0]) if b is None else b.ravel(),
    }
    return Problem(
        build_constraints(len(lower), lower.ravel(), upper.ravel(), **linear_constraints),
        names=names,
    )


def build_simplex(dimension=50):
    return Problem(build_constraints(dimension, 0, A_ub=np.ones((1, dimension)), b_ub=np.ones(1)))


def build_ordered_set(dimension=40):
    """Build 0 <= x[0] <= x[1] <= ... <= 1."""
    steps = -np.diff(np.eye(dimension), axis=0)
    return Problem(build_constraints(dimension, 0, 1, A_ub=steps, b_ub=np.zeros(dimension - 1)))


def build_random_facets(dimension=50, facet_count=200):
    normals = np.random.default_rng(0).normal(size=(facet_count, dimension))
    normals /= np.linalg.norm(normals, axis=1, keepdims=True)
    return Problem(build_constraints(dimension, A_ub=normals, b_ub=np.ones(facet_count)))


def build_birkhoff(size=10):
    """Build the polytope of doubly stochastic `size` x `size` matrices."""
    identity, ones = np.eye(size), np.ones(size)
    sums = np.vstack([np.kron(identity, ones), np.kron(ones, identity)])
    return Problem(build_constraints(size**2, 0, A_eq=sums, b_eq=np.ones(2 * size)))


def build_rotated_cube(dimension=100):
    normals = np.vstack([build_rotation(dimension), -build_rotation(dimension)])
    return Problem(build_constraints(dimension, A_ub=normals, b_ub=np.ones(2 * dimension)))


def build_gaussian_orthant(dimension=50, correlation=0.7):
    index = np.arange(dimension)
    return Problem(build_constraints(dimension, 0), correlation ** np.abs(index[:, None] - index))


def build_sparse_packing(dimension=100, resource_count=50, nonzero_count=3):
    """Build the packing polytope A x <= 1, x >= 0, with `nonzero_count` entries per column of A."""
    generator = np.random.default_rng(0)
    coefficients = np.zeros((resource_count, dimension))
    for column in coefficients.T:
        weights = generator.uniform(0.5, 1.5, nonzero_count)
        column[generator.choice(resource_count, nonzero_count, replace=False)] = weights
    coefficients = coefficients[coefficients.any(axis=1)]
    return Problem(
        build_constraints(dimension, 0, A_ub=coefficients, b_ub=np.ones(len(coefficients)))
    )


def build_budgeted_box(dimension=100, budget_count=5):
    """Build the unit box with budget constraints, each at 90% of its row's mean over the box."""
    membership_mask = np.random.default_rng(0).random((budget_count, dimension)) < 0.2
    linear_constraints = {
        "A_ub": membership_mask.astype(float),
        "b_ub": 0.45 * membership_mask.sum(axis=1),
    }
    return Problem(build_constraints(dimension, 0, 1, **linear_constraints))
