"""Static scales for activations, from batches of inputs."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from fakelowp._batches import as_batches, is_module
from fakelowp.arithmetic.catalog import ProfileLike, get_profile
from fakelowp.arithmetic.per_node.rules import Rule
from fakelowp.arithmetic.per_node.selectors import NodeLabels, Select
from fakelowp.arithmetic.profiles import Profile
from fakelowp.arithmetic.quantization.recipes import NO_RECIPE, Recipe
from fakelowp.errors import InputError
from fakelowp.graph.io.loading import load_model
from fakelowp.graph.io.model_files import ModelLike
from fakelowp.graph.nodes import name_of
from fakelowp.graph.passes.marks.weights import mark_weights
from fakelowp.graph.passes.placement import place
from fakelowp.graph.passes.selection import labels_of
from fakelowp.graph.runtime.feeds import checked_feeds, describe_input
from fakelowp.graph.runtime.stepping import step_through

# For each product: what selects it, its labels, and its activations' largest magnitude, if it ran.
_Observed = dict[Select, tuple[NodeLabels, float | None]]


def calibrate(model: Any, batches: Sequence[Any], *, profile: ProfileLike) -> Profile:
    """The profile with static scales, where its recipes scale the activations as a whole tensor.

    Each such product gets the largest magnitude that its activations reach in these batches, when
    the model runs without quantisation. Larger values then saturate. A PyTorch module runs in eval
    mode, and the products that one submodule makes itself share a magnitude.

    Args:
        model: An ONNX model or its path, or a `torch.nn.Module`.
        batches: For ONNX, mappings from input names to arrays. For a module, each is a tensor, a
            tuple of arguments or a dict of keyword arguments.
        profile: One with a recipe such as "fp8-tensor" or "nvfp4".

    Example: `fl.calibrate(model, batches, profile="h100+fp8-tensor")`.
    """
    profile = get_profile(profile)
    others = [rule for rule in profile.rules if rule.changes.keys() != {"recipe"}]
    unquantized = replace(profile, recipe=None, rules=tuple(others))
    observed = (_of_module if is_module(model) else _of_graph)(model, batches, unquantized)
    rules: list[Rule] = []
    for where, (labels, amax) in observed.items():
        recipe = profile.for_node(labels).recipe
        is_scaled = recipe and recipe.activations and recipe.activations.looks_at_tensor
        if recipe and is_scaled and amax is not None:
            if not np.isfinite(amax):
                raise InputError(f"the activations of {where} are not finite in these batches")
            rules.append(Rule(where, recipe=_static(recipe, amax)))
        elif any(rule.where.matches(labels) for rule in rules):
            # A module's rule would reach this child too.
            rules.append(Rule(where, recipe=recipe or NO_RECIPE))
    if not rules:
        raise ValueError(
            f"there is nothing to calibrate: under {profile}, no product of this model has a scale"
            " for its whole activations, as fp8-tensor and nvfp4 have"
        )
    return profile.with_rules(*rules)


def _static(recipe: Recipe, amax: float) -> Recipe:
    assert recipe.activations is not None
    return replace(recipe, activations=replace(recipe.activations, amax=amax))


def _of_graph(model: ModelLike, batches: Sequence[Any], profile: Profile) -> _Observed:
    loaded = load_model(model)
    mark_weights(loaded.graph)
    placement = place(loaded, profile, "native")
    inputs, observed = list(map(describe_input, loaded.graph.inputs)), _Observed()
    for feeds in as_batches(batches):
        for region, values in step_through(
            loaded, placement, checked_feeds(inputs, feeds), "native"
        ):
            (node,) = region.nodes
            labels = labels_of(node)
            if labels.weight is None:
                continue
            activations = node.inputs[0 if "Conv" in node.op_type else 1 - labels.weight]
            if activations is not None and (x := values.get(name_of(activations))) is not None:
                where = Select(name=labels.name)
                before = observed.get(where, (labels, 0))[1] or 0
                observed[where] = labels, float(np.abs(x.astype(np.float32)).max(initial=before))
    return observed


def _of_module(model: Any, batches: Sequence[Any], profile: Profile) -> _Observed:
    from fakelowp.torch.observers import largest_activations

    return {
        Select(module=path, weight=True, phase="forward"): (labels, amax)
        for path, (labels, amax) in largest_activations(model, batches, profile).items()
    }
