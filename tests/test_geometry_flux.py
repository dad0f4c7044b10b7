"""Flux models, checked against COBRApy's own solver."""

import numpy as np
import pytest

from jaxino.errors import ImproperError, InfeasibleError, InputError
from jaxino.geometry import Polytope, round_polytope
from tests.checks import sample
from tests.test_geometry import compute_volume

pytestmark = pytest.mark.cobra


@pytest.fixture
def model(textbook_model):
    with textbook_model:
        yield textbook_model


def check_against_solver(model, reactions=None):
    """Compare the free fluxes with flux variability analysis, and check feasibility."""
    import cobra

    rounded = round_polytope(Polytope.from_cobra(model))
    ranges = cobra.flux_analysis.flux_variability_analysis(
        model, reactions, fraction_of_optimum=0, processes=1
    )
    columns = [model.reactions.index(name) for name in ranges.index]
    assert np.array_equal(
        rounded.basis.any(axis=1)[columns], ranges.maximum - ranges.minimum > 1e-7
    )
    lower, upper = np.array([reaction.bounds for reaction in model.reactions]).T
    assert np.all((lower <= rounded.shift) & (rounded.shift <= upper))
    stoichiometry = cobra.util.create_stoichiometric_matrix(model)
    distant_point = rounded.shift + rounded.basis @ np.full(rounded.basis.shape[1], 20.0)
    assert np.all(
        abs(stoichiometry @ distant_point) <= 1e-9 * (abs(stoichiometry) @ abs(distant_point))
    )
    return rounded


def test_core_model(model):
    polytope = Polytope.from_cobra(model)
    assert (polytope.dimension, polytope.num_variables) == (24, 95)
    assert polytope.names == tuple(reaction.id for reaction in model.reactions)
    rounded = check_against_solver(model)
    assert len(rounded.facets) < len(rounded.offsets) / 2


def test_every_knock_out(model):
    infeasible_ids = []
    for reaction in model.reactions:
        with model:
            reaction.knock_out()
            if np.isnan(model.slim_optimize()):
                with pytest.raises(InfeasibleError, match="lower bound of ATPM"):
                    round_polytope(Polytope.from_cobra(model))
                infeasible_ids.append(reaction.id)
            else:
                check_against_solver(model)
    assert "EX_glc__D_e" in infeasible_ids


def test_growth_fixed_at_its_optimum(model):
    growth, optimum = model.reactions.Biomass_Ecoli_core, model.slim_optimize()
    for bounds in [(optimum, optimum), (optimum, 1000)]:
        growth.bounds = bounds
        assert check_against_solver(model).basis.shape[1] == 1
    growth.lower_bound = optimum * (1 - 1e-8)
    assert Polytope.from_cobra(model).dimension == 24
    growth.lower_bound = optimum * (1 + 1e-5)
    with pytest.raises(InfeasibleError, match="lower bound of Biomass_Ecoli_core"):
        round_polytope(Polytope.from_cobra(model))


def replace_default_bounds(model, bound):
    for reaction in model.reactions:
        reaction.bounds = [np.sign(b) * bound if abs(b) == 1000 else b for b in reaction.bounds]


def test_large_bounds(model):
    replace_default_bounds(model, 1e9)
    assert round_polytope(Polytope.from_cobra(model)).basis.shape == (95, 24)


def test_infinite_bounds_make_an_internal_cycle_unbounded(model):
    replace_default_bounds(model, np.inf)
    with pytest.raises(ImproperError, match=r"\(FRD7: 1, SUCDi: 1\)"):
        round_polytope(Polytope.from_cobra(model))


def test_custom_constraints(model):
    reactions, constraint = model.reactions, model.problem.Constraint
    difference = reactions.PGI.flux_expression - 2 * reactions.G6PDH2r.flux_expression
    model.add_cons_vars(constraint(difference, lb=0, ub=0, name="split"))
    model.add_cons_vars(constraint(reactions.PFK.forward_variable, lb=8, ub=9, name="measured"))
    rounded = check_against_solver(model)
    flux = dict(zip(Polytope.from_cobra(model).names, rounded.shift, strict=True))
    assert flux["PGI"] == pytest.approx(2 * flux["G6PDH2r"])
    assert 8 < flux["PFK"] < 9
    reactions.PFK.upper_bound = 7
    with pytest.raises(InfeasibleError) as error_info:
        round_polytope(Polytope.from_cobra(model))
    assert set(error_info.value.rows) == {
        "lower limit of constraint measured",
        "upper bound of PFK",
    }


def fix_bounds_by_variability(model, fraction):
    from cobra.flux_analysis import flux_variability_analysis

    ranges = flux_variability_analysis(model, fraction_of_optimum=fraction, processes=1)
    for name, bounds in ranges.iterrows():
        model.reactions.get_by_id(name).bounds = sorted(bounds)


@pytest.mark.parametrize("oxygen", [0, -5, -1000])
def test_solver_noise_in_bounds(model, oxygen):
    model.reactions.EX_o2_e.lower_bound = oxygen
    fix_bounds_by_variability(model, 1)
    rounded = round_polytope(Polytope.from_cobra(model))
    assert rounded.basis.shape[1] == 1
    endpoints = rounded.shift + np.outer(rounded.offsets / rounded.normals.T, rounded.basis)
    frd7 = endpoints[rounded.facets, model.reactions.index("FRD7")]
    assert (frd7.min(), frd7.max()) == pytest.approx(model.reactions.FRD7.bounds, abs=1e-5)


def test_solver_noise_does_not_remove_dimensions(model):
    fix_bounds_by_variability(model, 0.9)
    assert round_polytope(Polytope.from_cobra(model)).basis.shape[1] == 24


@pytest.mark.parametrize("excess", [1e-10, 5e-8])
def test_a_bound_may_be_infeasible_by_the_tolerance(model, excess):
    model.reactions.Biomass_Ecoli_core.lower_bound = model.slim_optimize() + excess
    assert round_polytope(Polytope.from_cobra(model)).basis.shape[1] == 1


def test_removed_reactions_and_orphan_metabolites(model):
    import cobra

    model.remove_reactions(["FRUpts2", "EX_fru_e"])
    model.add_metabolites([cobra.Metabolite("orphan")])
    assert Polytope.from_cobra(model).dimension == 24


@pytest.mark.parametrize("exchange", ["EX_o2_e", "EX_nh4_e"])
def test_an_infeasible_model_names_the_changed_bounds(model, exchange):
    model.reactions.Biomass_Ecoli_core.lower_bound = 0.9 * model.slim_optimize()
    model.reactions.get_by_id(exchange).lower_bound = 0
    with pytest.raises(InfeasibleError, match=f"Biomass_Ecoli_core.*{exchange}") as error_info:
        round_polytope(Polytope.from_cobra(model))
    assert len(error_info.value.rows) <= 30


def build_pairs(count, bounds):
    """Return a model of `count` metabolites with an inflow and an outflow, and the inflows."""
    import cobra

    model = cobra.Model()
    for index in range(count):
        metabolite = cobra.Metabolite(f"m{index}")
        for name, sign in (("in", 1), ("out", -1)):
            reaction = cobra.Reaction(f"{name}{index}", "", "", *bounds)
            reaction.add_metabolites({metabolite: sign})
            model.add_reactions([reaction])
    return model, [reaction.flux_expression for reaction in model.reactions[::2]]


def sum_absolute_fluxes(model):
    return sum(each.forward_variable + each.reverse_variable for each in model.reactions)


def compute_inflow_volume(model):
    rounded = round_polytope(Polytope.from_cobra(model))
    return compute_volume(rounded._replace(basis=rounded.basis[::2]))


@pytest.mark.parametrize("form", ["direct", "total variable", "variable for each flux"])
def test_limit_on_total_absolute_flux(form):
    model, inflows = build_pairs(3, (-10, 10))
    Constraint, Variable = model.problem.Constraint, model.problem.Variable
    if form == "direct":
        model.add_cons_vars(Constraint(sum_absolute_fluxes(model), ub=8))
    elif form == "total variable":
        total = Variable("total", lb=0, ub=8)
        model.add_cons_vars([total, Constraint(sum_absolute_fluxes(model) - total, lb=0, ub=0)])
    else:
        limits = [Variable(f"limit{index}", lb=0) for index in range(3)]
        rows = [
            Constraint(t + s * v, lb=0)
            for t, v in zip(limits, inflows, strict=True)
            for s in (1, -1)
        ]
        model.add_cons_vars([*limits, *rows, Constraint(sum(limits), ub=4)])
    assert compute_inflow_volume(model) == pytest.approx(8**3 / 6)


@pytest.mark.parametrize("lower", [0, None])
def test_an_auxiliary_variable_is_eliminated(lower):
    model, inflows = build_pairs(2, (0, 3))
    pool = model.problem.Variable("pool", lb=0, ub=3)
    model.add_cons_vars([pool, model.problem.Constraint(sum(inflows) - pool, lb=lower, ub=0)])
    assert Polytope.from_cobra(model).names == ("in0", "out0", "in1", "out1")
    assert compute_inflow_volume(model) == pytest.approx(4.5)


def test_constraints_beyond_net_fluxes_are_rejected(model):
    Constraint, switch = model.problem.Constraint, model.problem.Variable("switch", type="binary")
    for expression, bounds, cause in [
        (sum_absolute_fluxes(model), {"lb": 600}, "not convex"),
        (sum_absolute_fluxes(model), {"ub": 600}, "more than 16,384 inequalities"),
        (model.reactions.PGI.flux_expression - switch, {"ub": 5}, "switch is binary"),
    ]:
        with model:
            model.add_cons_vars([switch, Constraint(expression, **bounds)])
            with pytest.raises(InputError, match=cause):
                Polytope.from_cobra(model)
    with pytest.raises(InputError, match=r"cobra\.Model"):
        Polytope.from_cobra("textbook")


def test_internal_cycles_are_named_in_the_summary(model):
    fluxes = Polytope.from_cobra(model)
    assert fluxes.cycle_names == ("FRD7", "SUCDi")
    result = sample(domain=fluxes, ess=500)
    assert "internal cycles" in result.summary() and "FRD7, SUCDi." in result.summary()
    model.reactions.FRD7.upper_bound = 0
    assert Polytope.from_cobra(model).cycle_names == ()


def test_the_sparse_form_agrees_with_the_dense_form(model, monkeypatch):
    dense = sample(domain=Polytope.from_cobra(model))
    monkeypatch.setattr("jaxino.geometry.polytope._MIN_SPARSE_VARIABLES", 0)
    monkeypatch.setattr("jaxino.runtime.problem._MIN_SPARSE_DIMENSION", 1)
    sparse = sample(domain=Polytope.from_cobra(model))
    assert len(sparse.draws) == 32 and sparse.cycle_names == dense.cycle_names
    np.testing.assert_array_equal(sparse.sd == 0, dense.sd == 0)
    assert np.all(abs(sparse.mean - dense.mean) <= 4 * np.hypot(sparse.mcse, dense.mcse) + 1e-9)
