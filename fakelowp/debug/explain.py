"""One element of a matrix product, step by step."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace
from fractions import Fraction
from typing import NamedTuple

import numpy as np

from fakelowp._batches import Feeds
from fakelowp._messages import ShownAsText, unknown
from fakelowp._types import Array, ArrayLike
from fakelowp.arithmetic.catalog import DEFAULT_PROFILE, ProfileLike, get_profile
from fakelowp.arithmetic.conversions import TO_FP32
from fakelowp.arithmetic.per_node.numerics import Numerics
from fakelowp.arithmetic.per_node.rules import describe_unmatched
from fakelowp.arithmetic.per_node.selectors import MATRIX_PRODUCTS
from fakelowp.debug.analysis.paired_run import open_run
from fakelowp.debug.diff.explanation import baseline_inputs
from fakelowp.graph.io.model_files import ModelLike
from fakelowp.graph.nodes import attributes_of, constant_of, name_of
from fakelowp.kernels import reference
from fakelowp.kernels.float_state import ieee_defaults
from fakelowp.ops.api.arrays import product_numerics, to_floats
from fakelowp.ops.core.context import Context, matmul_shape

_STEPS_SHOWN = 24


class SumStep(NamedTuple):
    """One product, or one block of them, from `k` on. `lost` is what this step left out."""

    k: int
    added: float
    accumulator: float
    exact: float
    lost: float


@dataclass(frozen=True)
class Explanation(ShownAsText):
    """What `fl.explain` returns.

    Attributes:
        steps: For each product or block: `k`, what it `added`, the `accumulator` and the `exact`
            sum after it, and what it `lost`.
        exact: The true sum of the rounded operands' products.
        result: The device's, in storage.
        remarks: What else a reader should know.

    Examples:
        >>> fl.explain([2048.0, 1.0], [1.0, 1.0], profile="fp16-acc16").steps[1].lost
        1.0
    """

    steps: Sequence[SumStep]
    exact: float
    result: float
    remarks: Sequence[str] = ()

    def __str__(self) -> str:
        """A long sum shows its ends, and the steps that lost the most."""
        worst = sorted(self.steps, key=lambda step: -abs(step.lost))[: _STEPS_SHOWN - 8]
        shown = {step.k: step for step in (*self.steps[:4], *worst, *self.steps[-4:])}
        shown = {step.k: step for step in self.steps} if len(self.steps) <= _STEPS_SHOWN else shown
        lines = ["".join(f"{heading:>17}" for heading in SumStep._fields)]
        lines += ["".join(f"{x:17.9g}" for x in shown[k]) for k in sorted(shown)]
        return "\n".join(
            [
                *lines,
                f"result {self.result!r}; exact {self.exact!r};"
                f" {len(shown)} of {len(self.steps)} steps shown",
                *self.remarks,
            ]
        )


def _exactly(x: float) -> Fraction | float:
    return Fraction(x) if math.isfinite(x) else x


def explain(
    a: ArrayLike, b: ArrayLike, index: Sequence[int] = (), *, profile: ProfileLike = DEFAULT_PROFILE
) -> Explanation:
    """How `fl.matmul(a, b, profile=profile)[index]` comes about.

    Args:
        a: The left operand.
        b: The right operand.
        index: The position of one element in their product.
        profile: The arithmetic: a name, a TOML file's path or an `fl.Profile`.

    Returns:
        The sum's steps, with what each lost. Print it for a table.

    Examples:
        >>> result = fl.explain([2048.0, 1.0], [1.0, 1.0], profile="fp16-acc16")
        >>> result.exact, result.result
        (2049.0, 2048.0)
    """
    left, right = to_floats(a, "a"), to_floats(b, "b")
    return _explained(left, right, index, product_numerics(get_profile(profile), a, b))


@ieee_defaults
def _explained(a: Array, b: Array, index: Sequence[int], numerics: Numerics) -> Explanation:
    shape, place = matmul_shape(a.shape, b.shape), tuple(index)
    if numerics.quantized:
        raise ValueError("explain does not follow a recipe's scales; use the profile without it")
    if numerics.for_sum(a.shape[-1], a.size // max(a.shape[-1], 1), b.shape[-1]).products:
        raise ValueError(
            "explain follows one unbroken chain;"
            " use the profile without products, split_k and promotion_interval"
        )
    if len(place) != len(shape) or not all(-n <= i < n for i, n in zip(place, shape, strict=True)):
        raise ValueError(f"the index {place} is not one of a product of shape {shape}")
    rows = a if a.ndim == 1 or b.ndim == 1 else a[..., :, None, :]
    columns = b if b.ndim == 1 else b.mT if a.ndim == 1 else b.mT[..., None, :, :]
    row, column = (
        reference.round(np.broadcast_to(x, (*shape, a.shape[-1]))[place], to)
        for x, to in zip((rows, columns), numerics.operands, strict=True)
    )

    steps, total, exact = [], np.zeros((1, 1), np.float32), _exactly(0)
    for k in range(0, len(row), numerics.unit.block):
        left, right = row[k : k + numerics.unit.block], column[k : k + numerics.unit.block]
        added = sum(map(_exactly, np.multiply(left, right, dtype=np.float64).tolist()))
        before = total.item()
        total = reference.dot(
            left[None], right[:, None], total, numerics.unit, numerics.operands, TO_FP32
        )
        exact += added
        steps.append(
            SumStep(
                k,
                float(added),
                total.item(),
                float(exact),
                float(_exactly(before) + added - _exactly(total.item())),
            )
        )
    return Explanation(steps, float(exact), Context(reference, numerics).store(total).item())


def explain_node(
    model: ModelLike, feeds: Feeds, name: str, index: Sequence[int], profile: ProfileLike | None
) -> Explanation:
    run = open_run(model, profile, "fp32")
    products = [stage.name for stage in run.stages if stage.node.op_type in MATRIX_PRODUCTS]
    if name not in products:
        raise unknown("MatMul or Gemm node", name, products)
    stage, inputs = baseline_inputs(run, name, feeds)
    attributes = attributes_of(stage.node)
    operands = [
        np.asarray(inputs.get(name_of(v), constant_of(v))) for v in stage.node.inputs[:2] if v
    ]
    a, b = (
        x.mT if attributes.get(f"trans{side}") else x
        for x, side in zip(operands, "AB", strict=True)
    )
    story = _explained(to_floats(a, "A"), to_floats(b, "B"), index, stage.numerics)
    remarks = []
    if stage.node.op_type == "Gemm":
        remarks.append("this is the Gemm's product alone, before alpha and the bias")
    if run.placement.unmatched_rules:
        remarks.append(describe_unmatched(run.placement.unmatched_rules))
    return replace(story, remarks=remarks)
