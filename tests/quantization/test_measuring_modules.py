"""calibrate and sweep on modules that do more than call their layers."""

import pytest
import torch
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

import fakelowp as fl

from support.models import normal

X = torch.tensor(normal(2, 10, 32))
FP8 = fl.get_profile("h100+fp8-tensor")


class LowRank(nn.Linear):
    """Its own products have larger activations than its input."""

    def __init__(self):
        super().__init__(32, 32)
        self.down, self.up = torch.tensor(normal(2, 32, 32))
        self.gate, self.unused = nn.Linear(32, 32), nn.Linear(32, 32)

    def forward(self, x):
        return super().forward(self.gate(x)) + x @ self.down @ self.up


def amax_by_module(static):
    return {
        rule.where.module[0]: getattr(rule.recipe.activations, "amax", None)
        for rule in static.rules
        if rule.where.module and rule.recipe != "none"
    }


def test_calibration_sees_every_product_of_a_module():
    model = nn.Sequential(LowRank())
    found = amax_by_module(fl.calibrate(model, [X], profile=FP8))
    assert found["0"] == pytest.approx((X @ model[0].down).abs().max().item())
    assert (found["0.gate"], found["0.unused"]) == (X.abs().max().item(), None)


def test_a_skipped_child_stays_unquantised_under_a_calibrated_parent():
    dynamic = fl.get_profile("h100").quantized("fp8-tensor", skip="0.gate")
    last = fl.calibrate(nn.Sequential(LowRank()), [X], profile=dynamic).rules[-2]
    assert (last.where.module, last.recipe) == (("0.gate",), "none")


def test_calibration_sees_the_projections_of_attention():
    model = nn.TransformerEncoderLayer(32, 4, 48, batch_first=True)
    found = amax_by_module(fl.calibrate(model, X, profile=FP8))
    assert {path for path in found if found[path]} == {"self_attn", "linear1", "linear2"}


def test_batches_may_come_from_a_loader_or_a_generator():
    model = nn.Linear(32, 8)
    assert fl.calibrate(model, DataLoader(TensorDataset(X)), profile=FP8) == fl.calibrate(
        model, X, profile=FP8
    )
    assert fl.sweep(model, iter(X), profiles=[FP8]) == fl.sweep(model, list(X), profiles=[FP8])


def test_a_module_is_measured_in_eval_mode_and_left_as_it_was():
    model = nn.Sequential(nn.Linear(32, 32).eval(), nn.BatchNorm1d(10), nn.Dropout())
    assert fl.sweep(model, X, profiles=["ieee"]).rows == [("ieee", 0)]
    assert [layer.training for layer in model] == [False, True, True]
    assert not model[1].running_mean.any()


def test_profiles_of_one_name_are_told_apart():
    skipping = fl.get_profile("h100").quantized("fp8-tensor", skip="1")
    model = nn.Sequential(nn.Linear(32, 8), nn.Linear(8, 8))
    rows = fl.sweep(model, X, profiles=[FP8, "h100", skipping]).rows
    assert [row.profile for row in rows] == ["h100+fp8-tensor (1)", "h100", "h100+fp8-tensor (2)"]
