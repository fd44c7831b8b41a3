"""tune: checks the arguments, and picks the search."""

import math
from collections.abc import Sequence
from concurrent.futures import Executor
from typing import Any, Literal

from fakelowp._batches import Progress, as_batches, is_module
from fakelowp._messages import unknown, warn_at_caller
from fakelowp.arithmetic.catalog import DEFAULT_PROFILE, ProfileLike, get_profile
from fakelowp.arithmetic.per_node.rules import describe_unmatched
from fakelowp.arithmetic.profiles import Profile
from fakelowp.arithmetic.quantization.recipes import NO_RECIPE, Recipe, RecipeLike, get_recipe
from fakelowp.debug.analysis.paired_run import open_run
from fakelowp.debug.subject import open_subject, refuse_unknown
from fakelowp.debug.tune.by_node import tune_nodes
from fakelowp.debug.tune.goals import Metric, goal_of
from fakelowp.debug.tune.layerwise.by_layer import tune_graph, tune_module
from fakelowp.debug.tune.result import Tuning
from fakelowp.debug.tune.trials import Clock
from fakelowp.errors import UnmatchedRuleWarning
from fakelowp.kernels.float_state import ieee_defaults

__all__ = ["Tuning", "tune"]

_UNITS = "module", "node"


@ieee_defaults
def tune(
    model: Any,
    feeds: Any,
    *,
    profile: ProfileLike | None = None,
    by: Literal["module", "node"] | None = None,
    metric: Metric | str | None = None,
    at_least: float | None = None,
    at_most: float | None = None,
    recipes: Sequence[RecipeLike] = (),
    budget: float | None = None,
    rtol: float | None = None,
    atol: float | None = None,
    expected: Any = None,
    executor: Executor | None = None,
    progress: Progress | None = None,
) -> Tuning:
    """Finds the few parts of a model that need more precision than the rest.

    Args:
        model: An ONNX model or its path, or a `torch.nn.Module`, which is left as it is.
        feeds: One batch or a list of them. For ONNX a batch maps input names to arrays. For a
            module it is a tensor, a tuple of arguments or a dict of keyword arguments.
        profile: The arithmetic to start from, such as "h100-fp16" or "b200+nvfp4".
        by: What is chosen: whole modules, as by default for a module, or single nodes.
        metric: "top1", "kl", "cosine", "relative_error", or a function from a batch's outputs and
            the baseline's to a number or a bool. Without one, `rtol` and `atol` are the target.
        at_least: A lower bound on the metric's mean over the batches.
        at_most: An upper bound on it.
        recipes: Those that a layer may have, the cheapest first; beyond the last it has none.
        budget: In seconds. When it ends, or on Ctrl-C, the result is the best so far.
        rtol: The relative tolerance on every output of every batch, as in `diff`.
        atol: The absolute one.
        expected: The outputs to aim for, one entry for each batch, in place of float32's.
        executor: Runs the batches of an ONNX model.
        progress: Called with a label, the runs of a batch so far, and an estimate of their total.

    Returns:
        The repair, as patterns, as a profile, and as a change to the model.

    Example: `fl.tune(module, inputs, profile="h100-fp16", metric="top1", budget=60).modules`.
    """
    by = ("module" if is_module(model) else "node") if by is None else by
    if by not in _UNITS:
        raise unknown("value of by:", by, _UNITS)
    if feeds is None:
        raise ValueError("tune needs inputs to run the model on")
    goal, ladder = goal_of(rtol, atol, metric, at_least, at_most), _ladder(recipes)
    chosen = None if profile is None else get_profile(profile)
    if is_module(model):
        from fakelowp.torch.observers import listed_batches

        if executor is not None:
            raise ValueError("a module runs in this process; leave out executor")
        chosen, batches = chosen or get_profile(DEFAULT_PROFILE), listed_batches(feeds)
    else:
        refuse_unknown(model)
        batches = as_batches(feeds)
    wanted = None if expected is None else _listed_like(expected, len(batches))
    is_eager = is_module(model) and by == "module"
    clock = Clock(budget, progress, 1 if is_module(model) and not is_eager else len(batches))
    try:
        if chosen and is_eager:
            start = _quantized(chosen, ladder)
            return tune_module(model, batches, start, goal, wanted, ladder, clock)
        subject = open_subject(model, batches, chosen)
        run = open_run(subject.model, chosen, None, keep_fp32=None)
        if (start := _quantized(run.settings.profile, ladder)) is not run.settings.profile:
            run = open_run(subject.model, start, None, keep_fp32=None)
        if unmatched := run.placement.unmatched_rules:
            warn_at_caller(UnmatchedRuleWarning(describe_unmatched(unmatched)))
        if by == "node" and not ladder:
            return tune_nodes(run, subject, goal, wanted, clock, executor)
        if subject.module is not None:
            raise ValueError('the recipes of a module are chosen by="module"')
        return tune_graph(run, batches, goal, wanted, ladder, clock, by == "module", executor)
    except KeyboardInterrupt:
        reason = "interrupted before any repair was tried"
        untouched = chosen or get_profile(DEFAULT_PROFILE)
        return Tuning(False, [], math.inf, 0, reason, profile=untouched, finished=False)


def _listed_like(expected: Any, count: int) -> list[Any]:
    """A module may return a tuple, so for one batch of its arguments only a list is a list."""
    is_list = isinstance(expected, list) or (isinstance(expected, tuple) and count > 1)
    return list(expected) if is_list else [expected]


def _ladder(recipes: Sequence[RecipeLike]) -> list[Recipe]:
    if not isinstance(recipes, list | tuple):
        raise TypeError(f'recipes must be a list, such as ["nvfp4", "fp8-row"], not {recipes!r}')
    return list(dict.fromkeys(get_recipe(recipe) for recipe in recipes if recipe != NO_RECIPE))


def _quantized(profile: Profile, ladder: Sequence[Recipe]) -> Profile:
    """A profile without a recipe starts from the cheapest."""
    has_recipe = profile.recipe or any(isinstance(rule.recipe, Recipe) for rule in profile.rules)
    return profile.quantized(ladder[0]) if ladder and not has_recipe else profile
