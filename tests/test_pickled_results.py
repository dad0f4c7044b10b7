"""A result or an error survives pickling."""

import copy
import pickle

import numpy as np
import pytest

import jaxino
from jaxino import ConvergenceError, JaxinoError, Polytope
from tests.checkpointed_runs import (
    run_sample,
)
from tests.checks import sample

SEGMENT = Polytope(A_eq=[[1, 1]], b_eq=[1], bounds=(0, 1), names=list("ab"))


@pytest.fixture(scope="module")
def result():
    return run_sample()


def test_a_pickled_result_keeps_all_but_a_traced_sampler(result):
    segment_result = sample(domain=SEGMENT, chains=64)
    for original in (result, segment_result):
        restored = pickle.loads(pickle.dumps(pickle.loads(pickle.dumps(original))))
        assert restored.summary() == original.summary()
        assert restored.to_pandas().equals(original.to_pandas())
        assert copy.copy(original).sampler is original.sampler
        assert copy.deepcopy(original).sampler.num_chains == 64
    assert sample(restored.sampler).labels == list("ab")
    with pytest.raises(JaxinoError, match=r"pickled.*jaxino\.save"):
        _ = pickle.loads(pickle.dumps(result)).sampler


def test_every_error_pickles_with_its_attributes(result):
    def list_subclasses(base):
        return {base}.union(*map(list_subclasses, base.__subclasses__()))

    errors = [error_type("message") for error_type in list_subclasses(JaxinoError)]
    errors += [jaxino.InfeasibleError("message", ["row"]), jaxino.ImproperError("message", [1, 0])]
    for error in errors:
        restored = pickle.loads(pickle.dumps(error))
        assert (type(restored), str(restored), vars(restored)) == (
            type(error),
            "message",
            vars(error),
        )
    restored = pickle.loads(pickle.dumps(ConvergenceError("message", result)))
    np.testing.assert_array_equal(restored.result.draws, result.draws)
