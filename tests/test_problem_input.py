"""Labels, quadratic potentials, starting points and deadlines, checked without sampling."""

import io
import pickle
import sys
import time
import tracemalloc
from types import SimpleNamespace

import jax
import jax.numpy as jnp
import numpy as np
import pandas as pd
import pytest
from scipy import optimize, stats
from scipy.linalg import null_space

from jaxino import ConvergenceError, Gaussian, InputError, Linear, Polytope
from jaxino.geometry import linear_programs
from jaxino.runtime import progress
from jaxino.runtime.problem import read_problem
from jaxino.runtime.sampler import Sampler
from jaxino.utils import deadlines
from tests.checks import assert_mean, sample

NAMED = Polytope(bounds=(-100, 100), names=["a", "b"])
BA = pd.Series({"b": 10.0, "a": 1.0})
COVARIANCE = pd.DataFrame([[4.0, 1], [1, 2]], ["b", "a"], ["b", "a"])
SIDES = pd.DataFrame({"a": [0, 1], "b": [10, 11]}, index=["lower", "upper"])


@pytest.mark.parametrize(
    "bounds",
    [
        SIDES,
        SIDES.iloc[::-1, ::-1],
        SIDES.T.iloc[::-1, ::-1],
        SIDES.T.set_axis(["lower_bound", "upper_bound"], axis=1),
        SIDES.set_axis(["min", "max"]),
        SIDES.set_axis(["first", "last"]),
        SIDES.set_axis(["first", "last"]).T,
        pd.Series({"b": (10, 11), "a": (0, 1)}),
        (SIDES.loc["lower"], SIDES.loc["upper"][::-1]),
        [SIDES["a"][::-1], SIDES["b"]],
    ],
)
def test_labelled_bounds(bounds):
    lower, upper = Polytope(bounds=bounds, names=["a", "b"]).get_arrays()[4:]
    assert (lower.tolist(), upper.tolist()) == ([0, 10], [1, 11])


@pytest.mark.parametrize("index", [None, [7, 3], ["p", "q"]])
def test_labelled_rows(index):
    table, rhs = pd.DataFrame([[1, 10], [2, 3]], index, ["a", "b"]), pd.Series([9, 4], index)
    polytope = Polytope(table, rhs.sort_values(), [BA, table.iloc[1]], [9, 4])
    assert polytope.names == ("a", "b")
    assert [each.tolist() for each in polytope.get_arrays()[:4]] == [[[1, 10], [2, 3]], [9, 4]] * 2
    assert Polytope(BA, 1, names=["a", "b"]).get_arrays()[0].tolist() == [[1, 10]]


@pytest.mark.parametrize(
    ("domain", "x0"),
    [
        (NAMED, None),
        (NAMED, {"w": np.zeros(2)}),
        (None, {"b": 0.0, "a": 0.0}),
        (None, pd.Series({"a": 0.0, "b": 0.0})),
    ],
)
def test_labelled_potentials(domain, x0):
    for covariance in (COVARIANCE, COVARIANCE.iloc[::-1], COVARIANCE.iloc[::-1, ::-1]):
        V = pickle.loads(pickle.dumps(Gaussian(BA, covariance)))
        factor, centre, _ = read_problem(V, x0, domain, ()).form
        assert centre.tolist() == [1, 10]
        np.testing.assert_allclose(np.linalg.inv(factor.T @ factor), [[2, 1], [1, 4]])
    box = domain or Polytope(bounds=[(0, 1)] * 2)
    assert read_problem(Linear(BA), x0, box, ()).form.linear_term.tolist() == [1, 10]


def test_a_labelled_potential_can_be_traced():
    V, expected = Gaussian(BA, BA[::-1]), -stats.norm([1, 10], [1, 10**0.5]).logpdf([2, 5]).sum()
    assert jax.jit(lambda V: V({"a": 2.0, "b": 5.0}))(V) == pytest.approx(expected)


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: sample(Linear(BA.rename({"a": "c"})), domain=NAMED), r"only the Linear has \['c'"),
        (lambda: sample(Gaussian(BA, 1), {"a": 0.0, "c": 0.0}), "do not match"),
        (lambda: Gaussian(BA.rename({"a": "c"}), COVARIANCE), "do not match"),
        (lambda: Polytope(COVARIANCE, BA.rename({"a": "c"})), "do not match"),
        (lambda: Polytope(BA, 1, bounds=pd.Series({"a": (0, 1), "c": (0, 1)})), "do not match"),
        (lambda: Polytope(bounds=SIDES.reset_index(drop=True)), "ambiguous"),
        (lambda: Polytope(bounds=optimize.LinearConstraint([[1, 1], [1, -1]], 0, 1)), "domain="),
        (lambda: Polytope([1, 1], 1, bounds=optimize.NonlinearConstraint(sum, 0, 1)), "Nonlinear"),
        (lambda: Gaussian({"a": 0, "b": 1}, 1), "not a dict.*Series"),
        (lambda: Linear({"a": 0, "b": 1}), "not a dict.*Series"),
        (lambda: Gaussian([0, 0], np.float32([[1.1, 0], [0.003, 1.1]])), "not symmetric"),
        (lambda: Gaussian([0, 0], [1, -1]), "not positive definite"),
        (lambda: sample(Gaussian([0, 0], [1, 0])), "not positive definite"),
    ],
)
def test_invalid_input_is_reported(call, message):
    with pytest.raises(InputError, match=message):
        call()


def test_unsorted_keys_are_rejected_only_if_the_order_matters():
    x0, box = {"price": 0.5, "amount": 0.5}, [(0, 1), (0, 100)]
    for V, start, domain in [
        (None, x0, Polytope(bounds=box)),
        (None, [{"inner": x0}], Polytope([1, 2], 3, bounds=(0, 1))),
        (Gaussian([0, 50], 1), x0, None),
    ]:
        with pytest.raises(InputError, match="ambiguous"):
            read_problem(V, start, domain, ())
    read_problem(Gaussian([0, 0], 1), x0, Polytope([1, 1], 1, bounds=(0, 1)), ())
    read_problem(None, x0, Polytope(bounds=box, names=["amount", "price"]), ())


@pytest.mark.parametrize(("count", "length_scale"), [(20, 0.1), (60, 0.3)])
def test_a_posterior_covariance_in_float32(count, length_scale):
    def compute_posterior(dtype):
        points = np.append(np.linspace(0, 1, count), np.linspace(0.03, 0.97, 8)).astype(dtype)
        kernel = np.exp(-((points[:, None] - points) ** 2) / (2 * length_scale**2))
        cross, observed = kernel[:count, count:], kernel[count:, count:]
        inverse = np.linalg.inv(observed + dtype(0.01) * np.eye(8, dtype=dtype))
        return kernel[:count, :count] - cross @ inverse @ cross.T

    factor = Gaussian(np.zeros(count), compute_posterior(np.float32)).quadratic.precision_factor
    inverse, expected = np.linalg.inv(factor), compute_posterior(np.float64)
    np.testing.assert_allclose(inverse @ inverse.T, expected, atol=0.01 * expected.max())


def test_the_advice_for_a_singular_covariance():
    mean, cov = np.zeros(2), np.ones((2, 2))
    with pytest.raises(InputError, match=r"cov \+ N @ N\.T.*A_eq=N\.T and b_eq=N\.T @ mean"):
        sample(Gaussian(mean, cov))
    N = null_space(cov)
    domain = Polytope(A_eq=N.T, b_eq=N.T @ mean, bounds=[(0, 1), (0, 3)])
    draws = sample(Gaussian(mean, cov + N @ N.T), domain=domain).draws
    assert_mean(draws, stats.truncnorm(0, 1).mean())


@pytest.mark.parametrize(
    "call",
    [
        lambda: sample(Gaussian(np.zeros(30_000), 1.0)),
        lambda: sample(Gaussian(0, precision=np.ones(11_000)), np.zeros(11_000)),
        lambda: sample(domain=Polytope(bounds=[(0, 1)] * 12_000)),
    ],
)
def test_the_dimension_limit_precedes_allocation(call):
    tracemalloc.start()
    try:
        with pytest.raises(InputError, match="dimensions"):
            call()
        assert tracemalloc.get_traced_memory()[1] < 1e8
    finally:
        tracemalloc.stop()


@pytest.mark.parametrize(
    ("is_inside", "bounds"),
    [(lambda x: (x > 0.8).all(), (0, 1)), (lambda x: x[0] > x[1] + 30, (0, None))],
)
def test_a_start_is_found_if_v_is_infinite_at_the_centre(is_inside, bounds):
    domain = Polytope(bounds=[bounds] * 3)
    problem = read_problem(lambda x: jnp.where(is_inside(x), x.sum(), jnp.inf), None, domain, ())
    assert is_inside(problem.rounded.shift)


def test_max_time_interrupts_a_factorisation(monkeypatch):
    monkeypatch.setattr(deadlines, "_MIN_SECONDS", 0)
    monkeypatch.setattr(np.linalg, "cholesky", lambda matrix: time.sleep(2) or matrix)
    start = time.monotonic()
    with pytest.raises(ConvergenceError, match=r"max_time of 0\.1 s.*prepared"):
        sample(domain=Polytope(bounds=[(0, 1)] * 3), max_time=0.1)
    assert time.monotonic() - start < 1.5


def test_a_timeout_in_a_linear_program_is_not_infeasibility(monkeypatch):
    def run_until_timeout(*_, options):
        time.sleep(options["time_limit"])
        return optimize.OptimizeResult(success=False)

    constraints, _ = Polytope([1, 1], 1).build_constraints()
    monkeypatch.setattr(deadlines, "_MIN_SECONDS", 0)
    monkeypatch.setattr(optimize, "linprog", run_until_timeout)
    with deadlines.set_deadline(0.05), pytest.raises(ConvergenceError):
        linear_programs.find_feasible_point(constraints)


TERMINAL = type("Terminal", (io.StringIO,), {"isatty": lambda _: True})
NOTEBOOK = type("OutStream", (io.StringIO,), {"__module__": "ipykernel.iostream"})


@pytest.mark.parametrize(
    ("stream_type", "disable", "is_shown"),
    [(io.StringIO, "", False), (TERMINAL, "", True), (TERMINAL, "1", False), (NOTEBOOK, "", True)],
)
def test_where_the_progress_bar_appears(monkeypatch, stream_type, disable, is_shown):
    monkeypatch.setattr(sys, "stderr", stream := stream_type())
    monkeypatch.setattr(progress, "_DELAY_SECONDS", 0)
    monkeypatch.setenv("TQDM_DISABLE", disable)
    with progress.ProgressMonitor(None, True) as monitor:
        monitor.show_progress("draws", 1, 2)
    assert bool(stream.getvalue()) == is_shown


def convert_to_xarray(table):
    return pytest.importorskip("xarray").DataArray(table)


@pytest.mark.parametrize("convert", [lambda table: table, convert_to_xarray])
def test_args_with_permuted_labels_are_an_error(convert):
    def V(x, data):
        return x @ x

    x0 = convert(BA.sort_index())
    for data in (convert(BA), {"nested": convert(COVARIANCE.sort_index())}):
        for start, domain in ((None, NAMED), (x0, None), (x0, Polytope(bounds=[(-99, 99)] * 2))):
            with pytest.raises(InputError, match=r"args has the labels \['b', 'a'\]"):
                read_problem(V, start, domain, (data,))
    for data in (convert(BA).loc[["a", "b"]], BA.to_numpy(), BA.set_axis(["c", "d"])):
        problem = read_problem(V, x0, None, (data,))
    chains = SimpleNamespace(potential=np.zeros(1))
    sampler = Sampler.from_problem(problem, None, chains, None, None)
    with pytest.raises(InputError, match="args has the labels"):
        sampler.run(jax.random.key(0), 1, args=(convert(BA),))


def test_a_default_index_is_aligned_with_its_permutation():
    polytope = Polytope(pd.DataFrame([[1, 1]], columns=[1, 0]), [100], bounds=(0, None))
    values = pd.Series([1.0, 10])
    assert read_problem(Gaussian(values, 1), None, polytope, ()).form.centre.tolist() == [10, 1]
    assert read_problem(Linear(values), None, polytope, ()).form.linear_term.tolist() == [10, 1]
    assert read_problem(Gaussian(values, 1), None, NAMED, ()).form.centre.tolist() == [1, 10]


def test_xarray_coordinates_are_labels():
    vector, matrix, sides = map(convert_to_xarray, (BA, COVARIANCE, SIDES.iloc[:, ::-1]))
    form = read_problem(Gaussian(vector, matrix), None, NAMED, ()).form
    assert form.centre.tolist() == [1, 10]
    assert np.linalg.inv(form.precision_factor.T @ form.precision_factor)[0, 0] == pytest.approx(2)
    for bounds in (sides, (sides[0], sides[1])):
        arrays = Polytope(matrix, vector[::-1], [vector], [1], bounds, ["a", "b"]).get_arrays()
        expected = [[[1, 4], [2, 1]], [10, 1], [[1, 10]], [1], [0, 10], [1, 11]]
        assert [array.tolist() for array in arrays] == expected
