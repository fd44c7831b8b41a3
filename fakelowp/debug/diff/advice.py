"""What to try against a culprit. The tests follow each sentence, and check that it helps."""

from collections.abc import Sequence
from itertools import accumulate

from fakelowp.arithmetic.formats import BF16, FP32
from fakelowp.arithmetic.units import Chain
from fakelowp.debug.analysis.stages import Stage
from fakelowp.debug.analysis.suspects.records import Suspect
from fakelowp.graph.passes.selection import labels_of

_LONGEST_LIST = 100  # In characters.
# keep_fp32 changes no dtype, so it cannot steer code that asks for one.
AGAINST_DTYPE_CODE = "use bf16, or tune the module and apply its repair, which changes the dtypes"


def is_beyond_float32(stage: Stage, suspect: Suspect) -> bool:
    """Whether float32 is what fails, so that keeping the node in it would change nothing."""
    if suspect.cause != "accumulation":
        return False
    numerics = stage.numerics
    if stage.multiplies:
        return isinstance(numerics.unit, Chain) and numerics.unit.output == FP32
    return numerics.sums.narrowest == FP32


def advice_for(stage: Stage, suspect: Suspect, kept: Sequence[str]) -> str:
    """`kept` names the nodes that cure it in float32."""
    if is_beyond_float32(stage, suspect):
        if stage.node.op_type == "CumSum":
            return "take the running sum in float64"
        order = "products" if stage.multiplies else "sums"
        return f"float32 itself drifts here: split the sum, as {order}=Cascade(1024) does"
    names = list(map(repr, kept))
    count = max(sum(length <= _LONGEST_LIST for length in accumulate(map(len, names))), 1)
    shown = ", ".join(names[:count])
    more = f" and {len(kept) - count} more (see .keep_fp32)" if len(kept) > count else ""
    options = [f"keep {shown}{more} in float32"] if kept else []
    return ", or ".join(options + _alternatives(stage, suspect))


def _alternatives(stage: Stage, suspect: Suspect) -> list[str]:
    numerics, cause = stage.numerics, suspect.cause
    if cause in ("overflow", "underflow") and suspect.inside:
        if "probabilities" in suspect.values and numerics.attention.normalize == "before":
            return ["divide by their sum last, as Attention(normalize='after') does"]
        if stage.multiplies and numerics.unit.input.bits <= 8:
            return ["scale its operands, as the recipe fp8-row does"]
        sums_narrowly = stage.multiplies and numerics.unit.output != FP32
        return ["accumulate in float32"] if sums_narrowly else []
    if cause in ("overflow", "underflow"):
        what = "values" if labels_of(stage.node).phase == "forward" else "loss"
        scaling = f"scale the {what} {'down' if cause == 'overflow' else 'up'}"
        value = next((v for v in stage.region.inputs if v.name == suspect.source), None)
        format = stage.format_of(value) if value else stage.format
        return [scaling, "use bf16"] if format.exponent_bits < BF16.exponent_bits else [scaling]
    if cause == "cancellation" and numerics.variance == "one_pass" and "Norm" in stage.node.op_type:
        return ["take the variance in two passes"]
    return {
        "cancellation": ["subtract before the values grow"],
        "accumulation": ["accumulate in float32", "split the sum"],
        "quantization": ["skip it", "give it a recipe whose elements have a wider range"],
        "mismatch": ["save it as a golden file, and show that to the backend's authors"],
    }.get(cause, [])
