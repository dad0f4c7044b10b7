"""Seeds, and what a result offers beyond its draws."""

import dataclasses

import jax
import jax.numpy as jnp
import matplotlib
import numpy as np
import pytest
from scipy import stats

import jaxino
from jaxino import Polytope
from jaxino.runtime.arguments import read_key
from tests.checks import sample

matplotlib.use("agg")
NAMES = ["a", "<b>$x^$", "fixed"]


def sample_box(seed, lower, names=NAMES):
    bounds = dict(zip(NAMES, [(lower, lower + 1), (0, 2), (3, 3)], strict=True))
    domain = Polytope(bounds=[bounds[name] for name in names], names=names)
    return jaxino.sample(seed, domain=domain, progress=False)


@pytest.fixture(scope="module")
def result():
    return sample_box(0, 0)


def test_an_integer_is_the_seed_of_a_key():
    expected = read_key(jax.random.key(7))
    for seed in (7, np.int64(7), jnp.int32(7), np.array(7)):
        np.testing.assert_array_equal(read_key(seed), expected)
    np.testing.assert_array_equal(jax.vmap(read_key)(jnp.array([7, 8]))[0], expected)
    assert (read_key(2**32 + 7) != expected).any()
    for invalid in (-1, 2**64, True, 7.0, None):
        with pytest.raises(jaxino.InputError, match="seed"):
            read_key(invalid)


@pytest.mark.parametrize("count", [1, 513, 4000])
def test_exactly_so_many_distinct_draws(result, count):
    draws, table = result.get_draws(count), result.to_pandas(count)
    assert draws.shape == (count, 3) and table.index.is_unique
    np.testing.assert_array_equal(table, draws)
    assert stats.kstest(draws[:, 0], "uniform").pvalue > 1e-4


def test_more_draws_than_the_ess_are_refused(result):
    with pytest.raises(jaxino.InputError, match="ess=1000000"):
        result.get_draws(1e6)


def test_quantiles(result):
    levels = np.array([0.1, 0.5])
    errors = result.compute_quantiles(levels)[:, 0] - levels
    assert np.all(abs(errors) < 4 * np.sqrt(levels * (1 - levels) / 4000))
    assert result.compute_quantiles(0.5).shape == (3,)
    with pytest.raises(jaxino.InputError, match="probabilities"):
        result.compute_quantiles([5, 95])


def test_results_are_compared_by_name(result):
    other = sample_box(1, 0.5, NAMES[::-1])
    table = jaxino.compare_results(result, other)
    assert list(table.index) == NAMES
    assert np.all(abs(table["shift"] - [-0.5, 0, 0]) <= 4 * table["stderr"])
    np.testing.assert_allclose(table["shift_in_sd"], [-(3**0.5), 0, 0], atol=0.1)
    figure = result.plot_marginals(NAMES, reference=other)
    figure.canvas.draw()
    assert [axes.get_title() for axes in figure.axes] == NAMES
    assert len(result.plot_marginals().axes) == 2
    with pytest.raises(jaxino.InputError, match=r"no variable 'fixd'.*fixed"):
        result.plot_marginals("fixd")


def test_the_legend_can_be_relabelled(result):
    figure = result.plot_marginals(["fixed", "a"], reference=result)
    original = figure.axes[0].get_legend()
    assert [text.get_text() for text in original.texts] == ["result", "reference"]
    legend = figure.axes[0].legend(["first", "second"])
    assert [handle.get_color() for handle in legend.legend_handles] == ["C0", "C1"]
    assert figure.findobj(type(legend)) == [legend]


def test_a_marginal_as_narrow_as_rounding_error_is_a_line(result):
    draws = 1 + np.finfo(float).eps * result.draws.round()
    [axes] = dataclasses.replace(result, draws=draws).plot_marginals("a").axes
    assert (len(axes.lines), len(axes.patches)) == (1, 0)


@pytest.mark.parametrize(
    ("names", "reference", "message"),
    [([], None, "1 to 100"), (0, None, "no variable 0"), ("a", np.zeros(3), "Expected a Result")],
)
def test_bad_arguments_of_a_plot_are_named(result, names, reference, message):
    with pytest.raises(jaxino.InputError, match=message):
        result.plot_marginals(names, reference)


def test_names_stay_text_in_a_notebook(result):
    assert "<td>&lt;b&gt;$x^$</td>" in result._repr_html_()


@pytest.fixture(scope="module")
def segment_result():
    domain = Polytope(A_eq=[[1, 1, 0], [1, 1, 1]], b_eq=[1, 1.5], bounds=(0, 1), names=list("abc"))
    return sample(domain=domain, chains=64)


def test_a_fixed_variable_shows_no_diagnostics(segment_result):
    *_, free_row, fixed_row, _ = segment_result.summary().splitlines()
    assert fixed_row.split() == ["c", "0.5", "0", "0", "fixed", "fixed"]
    assert "fixed" not in free_row
    assert (segment_result.ess[2], segment_result.rhat[2]) == (segment_result.draws[..., 0].size, 1)
    assert segment_result.ess.min() >= 4000


@pytest.mark.parametrize(
    "domain",
    [Polytope(bounds=[(1, 1), (2, 2), (3, 3)]), Polytope([[1, 1, 1]], [0], bounds=(0, None))],
)
def test_the_summary_of_a_single_point_says_so(domain):
    result = sample(domain=domain, chains=64)
    assert result.summary().endswith("the domain is a single point")
    assert result.ess.min() >= 4000
    assert result.rhat.max() == 1
