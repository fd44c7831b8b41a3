"""What `diff` and `sweep` say of a quantised model."""

import json
from dataclasses import replace

import numpy as np
import onnx
import pytest
import torch

import fakelowp as fl

from support.models import f32, mlp, normal, parse, run


def test_diff_counts_what_each_operand_loses():
    # Under a scale of 1, e2m1 ends at 6 and its steps there are 2, so only 7.5 saturates.
    x = np.zeros((1, 32), np.float32)
    x[0, :5] = 7.5, 6.9, 0.2, -0.1, 1
    model = parse("(float[1, 32] x) => (y) { y = MatMul(x, w) }", w=np.ones((32, 2), np.float32))
    result = fl.diff(model, [{"x": x}] * 2, profile="b200+mxfp4")
    losses = {loss.tensor: loss for loss in result.losses}
    assert losses["activations"][3:6] == (64, 2, 4)
    noise = np.square(f32(1.5, 0.9, 0.2, 0.1)).sum()
    assert losses["activations"].snr == pytest.approx(10 * np.log10(np.square(x).sum() / noise))
    assert losses["output"].snr == pytest.approx(20 * np.log10(15.5 / 2.5))
    assert losses["weights"].snr == np.inf
    assert json.loads(result.to_json())["losses"][1]["saturated"] == 2
    assert "saturated" in result.to_html()
    assert "saturated" not in fl.diff(model, {"x": x}).to_html()


@pytest.mark.parametrize("recipe", ["fp8-row", "int8", "int4-g32"])
def test_a_scale_that_fits_saturates_nothing(recipe):
    losses = fl.diff(mlp(), {"x": normal(50, 24)}, profile=f"b200+{recipe}").losses
    assert {loss.node for loss in losses} == {"h", "y"}
    assert not any(loss.saturated for loss in losses)


def test_the_recipe_is_named_as_the_cause_and_tune_undoes_it():
    model, feeds, options = mlp(), {"x": normal(3, 24)}, {"profile": "b200+mxfp4", "rtol": 1e-3}
    findings = fl.diff(model, feeds, **options).findings
    assert {(f.node, f.cause) for f in findings} == {("h", "quantization"), ("y", "quantization")}
    assert set(fl.tune(model, feeds, **options).keep_fp32) == {"h", "y"}
    assert fl.diff(model, feeds, profile="b200+fp8-row").ok


def test_sweep_gives_each_profiles_error():
    model, feeds = mlp(), {"x": normal(3, 24)}
    odd = replace(fl.get_profile("b200+mxfp4"), name="<b>")
    result = fl.sweep(model, feeds, profiles=["ieee", odd])
    exact, coarse = (run(model, feeds, profile=p) for p in ("ieee", odd))
    error = np.linalg.norm(coarse - exact) / np.linalg.norm(exact)
    assert result.rows == [("ieee", 0), ("<b>", pytest.approx(error))]
    assert [line.count("#") for line in str(result).splitlines()] == [0, 0, 30]
    assert "<b>" not in result.to_html()


def test_sweep_takes_a_module_and_a_metric():
    def largest_gap(outputs, baseline):
        return (outputs - baseline).abs().max()

    layer, x = torch.nn.Linear(1, 1, bias=False), torch.ones(1, 1)
    layer.weight.data.fill_(5)  # e2m1 has 4 and 6.
    result = fl.sweep(layer, [x, 2 * x], profiles=["b200+mxfp4"], metric=largest_gap)
    assert (result.metric, result.rows) == ("largest gap", [("b200+mxfp4", 1.5)])


def test_the_sweep_command(cli, tmp_path):
    onnx.save(mlp(), path := tmp_path / "model.onnx")
    profiles = "--profile", "b200+mxfp8", "--profile", "b200+mxfp4"
    status, text, _ = cli("sweep", path, *profiles, "--json", "--html", tmp_path / "chart.html")
    fine, coarse = (row["value"] for row in json.loads(text)["rows"])
    assert (status, 0 < fine < coarse) == (0, True)
    assert "b200+mxfp4" in (tmp_path / "chart.html").read_text()
    status, text, _ = cli(
        "sweep", path, *profiles, "--metric", "fakelowp.debug.sweep:relative_error"
    )
    assert (status, f"{coarse:.4g}" in text) == (0, True)
    assert cli("sweep", path, "--profile", "b200+fp5")[0] == 2
