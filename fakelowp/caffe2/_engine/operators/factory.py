"""Makes runnable operators from OperatorDefs. Importing this module registers every definition."""

from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import cache
from typing import TypeAlias

from fakelowp._messages import unknown
from fakelowp.arithmetic.catalog import PROFILES
from fakelowp.arithmetic.profiles import Profile
from fakelowp.caffe2._engine.blobs import Blob, Message
from fakelowp.caffe2._engine.errors import NetError
from fakelowp.caffe2._engine.flags import FLAGS
from fakelowp.caffe2._engine.operators import convolution, fakes, fills  # noqa: F401
from fakelowp.caffe2._engine.operators.definitions import DEFINITIONS, Definition, blamed_on
from fakelowp.graph.builders import Eager
from fakelowp.kernels import get_kernels
from fakelowp.kernels.float_state import ieee_defaults

Runnable: TypeAlias = Callable[[Sequence[Blob]], Sequence[Blob]]

OPERATOR_TYPES = frozenset([*DEFINITIONS, "Onnxifi"])


def definition_of(op: Message) -> Definition:
    if op.type not in DEFINITIONS:
        raise NetError(str(unknown("operator type", op.type, sorted(OPERATOR_TYPES))))
    with blamed_on(op):
        DEFINITIONS[op.type].check(op)
    return DEFINITIONS[op.type]


@cache
def clamping(name: str, clamp: bool) -> Profile:
    profile = PROFILES[name]
    # Caffe2's operators round every float, whatever else the net holds.
    return replace(
        profile, saturate=profile.saturate and clamp, saturate_constants=False, legacy=True
    )


def instantiate(op: Message) -> Runnable:
    definition = definition_of(op)
    with blamed_on(op):
        arguments = definition.arguments(op)
    if op.type == "Int8FCPackWeight" and op.engine == "DNNLOWP_ROWWISE":
        arguments["quantize_channelwise"] = 1
    kernels = get_kernels("native" if op.engine == "NATIVE" else definition.kernels)

    @ieee_defaults
    def run(blobs: Sequence[Blob]) -> Sequence[Blob]:
        profile = clamping(definition.profile, bool(FLAGS["caffe2_fbgemm_fake_fp16_clamp"]))
        return definition.apply(Eager(kernels, profile), op, blobs, arguments)

    return run
