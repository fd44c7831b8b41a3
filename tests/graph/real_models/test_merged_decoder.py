"""A decoder whose prefill and decoding steps are the branches of an If."""

import numpy as np
import onnxruntime
import pytest
import torch
from transformers import GPT2Config, GPT2LMHeadModel

import fakelowp as fl

from support.decoders import decode, save_merged

CONFIG = GPT2Config(vocab_size=50, n_positions=16, n_embd=16, n_layer=1, n_head=2)
PROMPT = [3, 14, 15, 9]


@pytest.fixture(scope="module")
def path(tmp_path_factory):
    """Its embeddings are so large that the first norm's squares overflow fp16."""
    torch.manual_seed(0)
    model, path = GPT2LMHeadModel(CONFIG), tmp_path_factory.mktemp("decoder") / "merged.onnx"
    model.transformer.wpe.weight.data *= 20_000
    save_merged(model, path)
    return path


def decoded(session):
    return decode(session, CONFIG, PROMPT, 3)


def test_it_agrees_with_onnxruntime_at_every_step(path):
    session = fl.Session(path, profile="fp32", strict=True)
    pairs = zip(decoded(session), decoded(onnxruntime.InferenceSession(path)), strict=True)
    for (_, actual), (_, expected) in pairs:
        for ours, theirs in zip(actual, expected, strict=True):
            np.testing.assert_allclose(ours, theirs, rtol=1e-4, atol=1e-6)
    assert session.coverage(decoded(session)[-1][0]).share == 1


def test_tune_repairs_both_branches_node_by_node(path):
    calls = decoded(fl.Session(path, profile="fp32"))[:2]
    tuning = fl.tune(path, [feeds for feeds, _ in calls], profile="fp16-acc32")
    assert tuning.ok
    assert all("ln_" in name for name in tuning.keep_fp32)
    broken = fl.Session(path, profile="fp16-acc32")
    mixed = onnxruntime.InferenceSession(tuning.to_onnx().SerializeToString())
    for feeds, (expected, *_) in calls:
        assert np.abs(broken.run(None, feeds)[0] - expected).max() > 0.05
        for repaired in fl.Session(path, profile=tuning.profile), mixed:
            assert 0 < np.abs(repaired.run(None, feeds)[0] - expected).max() < 0.005


@pytest.mark.parametrize("selector", ["optimum::if", "op=If"])
def test_a_rule_that_selects_the_if_reaches_inside(path, selector):
    (feeds, expected), *_ = decoded(fl.Session(path, profile="fp32"))
    profile = fl.get_profile("fp16-acc32").with_rules(fl.Rule.keep_fp32(selector))
    for model in path, fl.offload(path, profile=profile):
        actual = fl.Session(model, profile=profile).run(None, feeds)
        np.testing.assert_allclose(actual[0], expected[0], atol=1e-5)


def test_a_module_path_selects_in_both_branches(path):
    kept = fl.Session(path, profile="fp16-acc32", keep_fp32=["transformer.*ln_*"])
    for feeds, (expected, *_) in decoded(fl.Session(path, profile="fp32"))[:2]:
        np.testing.assert_allclose(kept.run(None, feeds)[0], expected, atol=0.005)


def test_a_mask_that_leaves_out_the_past_is_blamed_on_the_node_inside(path):
    session = fl.Session(path, profile="fp32")
    feeds, _ = decoded(session)[1]
    with pytest.raises(ValueError, match=r"^in node 'optimum::if' \(If\), node '[^']*attn/Add"):
        session.run(None, feeds | {"attention_mask": np.ones((1, 2), np.int64)})
