"""`verify` and `Golden.check` find a fault that only the native backend's plans have."""

import pytest

import fakelowp as fl
from fakelowp.graph.runtime.planning import _Planner
from fakelowp.testing import Golden

from support.models import mlp, normal


@pytest.fixture
def plant(monkeypatch):
    """Takes a function from the planner's outputs and replay to faulty ones."""
    run = _Planner.run
    return lambda fault: monkeypatch.setattr(_Planner, "run", lambda self: fault(*run(self)))


def negated(outputs):
    return [-y for y in outputs]


FAULTS = {
    "while planning": lambda outputs, replay: (negated(outputs), replay),
    "in a planned run": lambda outputs, replay: (outputs, lambda feeds: negated(replay(feeds))),
}


@pytest.mark.parametrize("when", FAULTS)
def test_a_faulty_plan_fails(when, plant):
    golden = Golden.record(mlp(), {"x": normal(3, 24)})
    assert golden.check()
    plant(FAULTS[when])
    for report in golden.check(), fl.verify(operators=["Neg"], examples=3):
        assert not report
        assert when in str(report)
    assert golden.check("reference")


def test_a_plan_that_keeps_its_first_values_fails(plant):
    batches = [{"x": normal(3, 24, seed=seed)} for seed in range(2)]
    assert fl.verify(mlp(), batches)
    plant(lambda outputs, replay: (outputs, lambda feeds: outputs))
    report = fl.verify(mlp(), batches)
    assert not report
    assert "after other inputs" in str(report)
