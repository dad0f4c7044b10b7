"""A Gaussian or a Linear that names some of the variables, and flux models near their optimum."""

import jax
import numpy as np
import pandas as pd
import pytest
from scipy import sparse, stats

import jaxino
from jaxino import Gaussian, ImproperError, InfeasibleError, InputError, Linear, Polytope
from jaxino.domains.sparse_polytope import SparsePolytope
from jaxino.geometry import round_polytope
from jaxino.runtime.problem import read_problem
from tests.checks import assert_mean, assert_moments, sample

NAMES = ["uptake", "secretion", "growth"]
MEAN = pd.Series({"growth": 1.0, "uptake": -2.0})
COVARIANCE = np.array([[0.25, 0.3], [0.3, 1.0]])
MEASURED = Gaussian(MEAN, COVARIANCE)
SLAB = Polytope(bounds=[(None, None), (0, 3), (None, None)], names=NAMES)


def test_a_gaussian_is_flat_in_the_variables_that_it_does_not_name():
    point = {"uptake": 0.5, "secretion": 7.0, "growth": 2.0}
    expected = -stats.multivariate_normal(MEAN, COVARIANCE).logpdf([2.0, 0.5])
    for position in (point, pd.Series(point), pd.Series(point | {"secretion": -1.0})):
        assert MEASURED(position) == pytest.approx(expected, rel=1e-5)
    assert Linear(MEAN)(pd.Series(point)) == pytest.approx(1.0)
    variances = pd.Series({"uptake": 4.0, "growth": 0.25})
    expected = -stats.norm.logpdf([2.0, 0.5], MEAN, [0.5, 2.0]).sum()
    assert Gaussian(MEAN, variances)(point) == pytest.approx(expected, rel=1e-5)


def test_draws_and_files_of_correlated_measurements(tmp_path):
    draws = sample(MEASURED, domain=SLAB, checkpoint=tmp_path / "run").draws
    assert_moments(draws, [-2, 1.5, 1], [1, 0.75, 0.25])
    assert_mean((draws[..., 0] + 2) * (draws[..., 2] - 1), 0.3)
    reordered = Gaussian(MEAN[::-1], pd.DataFrame(COVARIANCE, MEAN.index, MEAN.index))
    resumed = sample(reordered, domain=SLAB, checkpoint=tmp_path / "run")
    np.testing.assert_array_equal(resumed.draws, draws)

    sampler = jaxino.warm_up(0, MEASURED, domain=SLAB, progress=False)
    jaxino.save(tmp_path / "sampler", sampler)
    loaded = jaxino.load(tmp_path / "sampler", MEASURED, domain=SLAB)
    np.testing.assert_array_equal(sample(loaded).draws, sample(sampler).draws)
    other = Gaussian(MEAN.rename({"growth": "secretion"}), COVARIANCE)
    with pytest.raises(InputError, match="different problem"):
        jaxino.load(tmp_path / "sampler", other, domain=SLAB)


def test_the_normalizer_integrates_over_the_other_variables():
    estimate = jaxino.log_normalizer(0, MEASURED, domain=SLAB, progress=False)
    assert abs(estimate.value - np.log(3)) < 4 * estimate.stderr


def test_a_linear_potential_on_one_variable():
    domain = Polytope(bounds=[(0, 1), (0, 3), (0, None)], names=NAMES)
    draws = sample(Linear(pd.Series({"growth": 2.0})), domain=domain).draws
    assert_moments(draws, [0.5, 1.5, 0.5], [1 / 12, 0.75, 0.25])


def test_a_measurement_on_a_sparse_polytope():
    """In each pair of variables that sum to 1, the first is uniform or a truncated normal."""
    sums = sparse.kron(sparse.eye_array(500), [[1, 1]], "csr")
    names = [f"v{index}" for index in range(1000)]
    domain = Polytope(A_eq=sums, b_eq=np.ones(500), bounds=(0, 1), names=names)
    measured = Gaussian(pd.Series({"v4": 0.0, "v0": 0.3}), [0.1**2, 0.001**2])
    result = sample(measured, domain=domain, ess=200)
    assert isinstance(result.sampler.target.domain, SparsePolytope)
    mean, variance = stats.truncnorm(0, 10, scale=0.1).stats()
    assert_moments(result.draws[..., :6:2], [0.3, 0.5, mean], [1e-6, 1 / 12, variance])

    bounds = [(None, None)] * 4 + [(0, 1)] * 996
    with pytest.raises(ImproperError, match=r"\(v2: -?1, v3: -?1\)"):
        sample(measured, domain=Polytope(A_eq=sums, b_eq=np.ones(500), bounds=bounds, names=names))


@pytest.mark.slow
def test_traced_measurements():
    @jax.jit
    def draw_samples(measured):
        sampler = jaxino.warm_up(0, measured, domain=SLAB, num_steps=500)
        return sampler.run(1, 20)[1]

    assert_moments(np.asarray(draw_samples(MEASURED)), [-2, 1.5, 1], [1, 0.75, 0.25])


@pytest.mark.parametrize(
    "constraints",
    [
        {},
        # The second row sets the variable's scale, against which sin(pi) is rounding error.
        {"A_ub": [[1, np.sin(np.pi), 0], [1, -1, 0]], "b_ub": [1, 0]},
    ],
    ids=["exact", "rounding error"],
)
def test_an_unbounded_variable_that_is_not_measured_is_improper(constraints):
    domain = Polytope(**constraints, bounds=[(0, 1), (0, None), (0, 1)], names=NAMES)
    for V in (None, MEASURED):
        with pytest.raises(ImproperError, match=r"\(secretion: 1\)"):
            sample(V, domain=domain)


def test_a_variable_with_only_small_coefficients_has_a_large_scale():
    bounds = [(0, 1), (0, None), (0, 1)]
    domain = Polytope([[1, np.sin(np.pi), 0]], [1], bounds=bounds, names=NAMES)
    for quadratic in (None, MEASURED.align_variables(domain.names, "the polytope").quadratic):
        assert 0.1 < round_polytope(domain, quadratic).shift[1] * np.sin(np.pi) < 1


@pytest.mark.parametrize("build_potential", [Linear, lambda mean: Gaussian(mean, 1)])
@pytest.mark.parametrize(
    ("labels", "message"),
    [
        (["uptake", "GROWHT"], r"has \['GROWHT'\].*closest.*\['growth'\]"),
        (["uptake", "secretion", "growht"], r"has \['growht'\].*closest.*\['growth'\]"),
        (["pH"], r"has \['pH'\].*the polytope has \['growth', 'secretion', 'uptake'\]"),
        (["growth", "growth"], r"\['growth'\] are repeated"),
        (["growth", "growth", "uptake"], r"\['growth'\] are repeated"),
        (range(2), "numbers of variables must agree"),
    ],
)
def test_bad_labels_are_named(build_potential, labels, message):
    with pytest.raises(InputError, match=message):
        sample(build_potential(pd.Series(1.0, labels)), domain=SLAB)


def test_the_variables_need_names():
    cube = Polytope(bounds=[(0, 1)] * 3)
    with pytest.raises(InputError, match=r"Polytope\(names="):
        sample(MEASURED, domain=cube)
    form = read_problem(MEASURED, dict.fromkeys(NAMES, 0.5), cube, ()).form
    np.testing.assert_array_equal(form.centre, [1, 0, -2])  # in the sorted order of the keys
    with pytest.raises(InputError, match="numbers of variables must agree"):
        sample(Gaussian([0, 0], 1), dict.fromkeys(NAMES, 0.5), domain=cube)


@pytest.fixture
def model(textbook_model):
    with textbook_model:
        yield textbook_model


def compute_ranges(polytope, names):
    from scipy.optimize import linprog

    *rows, lower, upper = polytope.get_arrays()
    costs = np.eye(polytope.num_variables)[[polytope.names.index(name) for name in names]]
    bounds = np.column_stack([lower, upper])
    return [[sign * linprog(sign * cost, *rows, bounds).fun for sign in (1, -1)] for cost in costs]


@pytest.mark.cobra
@pytest.mark.parametrize(
    ("coefficients", "direction", "fraction"),
    [
        ({"Biomass_Ecoli_core": 1}, "max", 0.9),
        ({"Biomass_Ecoli_core": 1}, "max", 1),
        ({"Biomass_Ecoli_core": 30, "EX_ac_e": 1}, "max", 1),
        ({"PGI": 1}, "max", 0),
        ({"EX_o2_e": 1}, "min", 0.8),
        ({"GLCpts": 1}, "min", 1.5),
        ({"EX_glc__D_e": 1}, "max", 1.5),
        ({"EX_fru_e": 1}, "max", 0.9),
    ],
)
def test_the_fraction_means_what_it_does_in_cobra(model, coefficients, direction, fraction):
    from cobra.flux_analysis import flux_variability_analysis

    model.objective = {model.reactions.get_by_id(name): c for name, c in coefficients.items()}
    model.objective_direction = direction
    ranges = flux_variability_analysis(model, fraction_of_optimum=fraction, processes=1)
    polytope = Polytope.from_cobra(model, fraction_of_optimum=fraction)
    names = [*coefficients, "PGI", "EX_co2_e"]
    np.testing.assert_allclose(compute_ranges(polytope, names), ranges.loc[names], atol=1e-5)
    is_free = round_polytope(polytope).basis.any(axis=1)
    np.testing.assert_array_equal(is_free, ranges.maximum - ranges.minimum > 1e-7)


@pytest.mark.cobra
def test_an_objective_in_an_auxiliary_variable(model):
    total = model.problem.Variable("total")
    difference = model.reactions.Biomass_Ecoli_core.flux_expression - total
    optimum = model.slim_optimize()
    model.add_cons_vars([total, model.problem.Constraint(difference, lb=0, ub=0)])
    model.objective = model.problem.Objective(total + 1, direction="max")
    polytope = Polytope.from_cobra(model, fraction_of_optimum=0.9)
    expected = [0.9 * (optimum + 1) - 1, optimum]
    np.testing.assert_allclose(compute_ranges(polytope, ["Biomass_Ecoli_core"]), [expected])


@pytest.mark.cobra
def test_the_model_and_its_solution_are_not_modified(model):
    with model:
        model.objective = "ATPM"
        model.slim_optimize()
    before = model.solver.to_json(), model.solver.primal_values
    Polytope.from_cobra(model, fraction_of_optimum=0.9)
    assert (model.solver.to_json(), model.solver.primal_values) == before


@pytest.mark.cobra
def test_a_fraction_that_cannot_be_met_names_the_cause(model):
    for invalid in (-0.1, np.nan, np.inf, True, "0.9", [0.9]):
        with pytest.raises(InputError, match="fraction_of_optimum must be a finite number"):
            Polytope.from_cobra(model, fraction_of_optimum=invalid)
    with pytest.raises(InputError, match=r"maximum of 0\.8739.*at most 1"):
        Polytope.from_cobra(model, fraction_of_optimum=90)
    for objective, direction, message in [
        ("EX_glc__D_e", "max", r"maximum of -0\.479.*at least 1"),
        ("GLCpts", "min", r"minimum of 0\.479.*at least 1"),
        ({}, "max", "empty.*model.objective"),
    ]:
        model.objective, model.objective_direction = objective, direction
        with pytest.raises(InputError, match=message):
            Polytope.from_cobra(model, fraction_of_optimum=0.9)
    model.objective = "FRD7"
    model.reactions.FRD7.upper_bound = model.reactions.SUCDi.upper_bound = np.inf
    with pytest.raises(InputError, match=r"unbounded.*finite bounds"):
        Polytope.from_cobra(model, fraction_of_optimum=0.9)
    model.reactions.EX_glc__D_e.lower_bound = 0
    with pytest.raises(InfeasibleError, match="lower bound of ATPM"):
        Polytope.from_cobra(model, fraction_of_optimum=0.9)
