"""The matrix units of NVIDIA's and AMD's GPUs.

The parameters are findings of Khattak and Mikaitis (doi:10.1145/3830409), who measured GPUs, and
of Xie, Wang, Yang and Yang's MMA-Sim (arXiv:2511.10909). Each row of `ROWS` says which of them it
rests on. docs/matrix-units.md has the formulas that the parameters go into.
"""

from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from functools import partial
from typing import NamedTuple

from fakelowp._messages import listing
from fakelowp.arithmetic.fields import one_of
from fakelowp.arithmetic.formats import FORMATS, Format, FormatLike, get_format
from fakelowp.arithmetic.units import (
    AlignedSum,
    Chain,
    ExactSum,
    LaneSum,
    PairwiseSum,
    Unit,
    WidenedSum,
)


class Source(NamedTuple):
    """The evidence for a row.

    The row reproduces every dot product that Khattak and Mikaitis measured on the GPUs in
    `measured_on`; `limit` says what those measurements are restricted to. With `in_mmasim`, it
    agrees with MMA-Sim 2.1.1 on stress inputs. Nobody measured exponent floors or special values.
    """

    measured_on: tuple[str, ...]
    limit: str = ""
    in_mmasim: bool = True


class Scaling(NamedTuple):
    """Each operand has one scale of the format `scale` per `block` values of k."""

    scale: str
    block: int


@dataclass(frozen=True, kw_only=True)
class Row:
    """The unit that each of `architectures` has for each of `inputs`.

    `make` is a family of units.py with its parameters, and takes the formats and the scaling.
    """

    architectures: tuple[str, ...]
    inputs: tuple[str, ...]
    output: str
    variant: str | None = None
    scaling: Scaling | None = None
    make: Callable[..., Unit]
    source: Source


def _fused_multiply_adds(input: Format, *, input_b: Format, output: Format) -> Unit:
    return Chain(input, accumulator=output)


_FP8 = "e4m3", "e5m2"
_FP8_FP6_FP4 = "e4m3", "e5m2", "e3m2", "e2m3", "e2m1"
_SIMULATED = Source(measured_on=())

ROWS = [
    # NVIDIA Volta and Turing.
    Row(
        architectures=("volta",),
        inputs=("fp16",),
        output="fp32",
        make=partial(AlignedSum, block=4, alignment_bits=23, exponent_floor=-131),
        source=Source(measured_on=("V100",)),
    ),
    Row(
        architectures=("volta",),
        inputs=("fp16",),
        output="fp16",
        make=partial(AlignedSum, block=4, alignment_bits=23, exponent_floor=-19),
        source=Source(measured_on=("V100",)),
    ),
    Row(
        architectures=("turing",),
        inputs=("fp16",),
        output="fp32",
        variant="m8n8k4",
        make=partial(AlignedSum, block=4, alignment_bits=23, exponent_floor=-131),
        source=_SIMULATED,
    ),
    Row(
        architectures=("turing",),
        inputs=("fp16",),
        output="fp16",
        variant="m8n8k4",
        make=partial(AlignedSum, block=4, alignment_bits=23, exponent_floor=-19),
        source=_SIMULATED,
    ),
    Row(
        architectures=("turing",),
        inputs=("fp16",),
        output="fp32",
        make=partial(AlignedSum, block=8, alignment_bits=24, exponent_floor=-132),
        source=_SIMULATED,
    ),
    Row(
        architectures=("turing", "ampere", "ada"),
        inputs=("fp16",),
        output="fp16",
        make=partial(AlignedSum, block=8, alignment_bits=24, exponent_floor=-20),
        source=Source(measured_on=("A100", "A2", "L40S", "RTX 1000 Ada")),
    ),
    # NVIDIA Ampere and Ada.
    Row(
        architectures=("ampere", "ada"),
        inputs=("fp16", "bf16"),
        output="fp32",
        make=partial(AlignedSum, block=8, alignment_bits=24, exponent_floor=-132),
        source=Source(measured_on=("A100", "A2", "L40S", "RTX 1000 Ada")),
    ),
    Row(
        architectures=("ampere", "ada"),
        inputs=("tf32",),
        output="fp32",
        make=partial(AlignedSum, block=4, alignment_bits=24, exponent_floor=-132),
        source=Source(measured_on=("A100", "A2", "L40S", "RTX 1000 Ada")),
    ),
    Row(
        architectures=("ada",),
        inputs=_FP8,
        output="fp32",
        make=partial(AlignedSum, block=16, alignment_bits=13, exponent_floor=-132, result_bits=13),
        source=Source(measured_on=("L40S", "RTX 1000 Ada")),
    ),
    Row(
        architectures=("ada",),
        inputs=_FP8,
        output="fp16",
        make=partial(AlignedSum, block=16, alignment_bits=13, exponent_floor=-20),
        source=Source(measured_on=("RTX 1000 Ada",)),
    ),
    # NVIDIA Hopper and Blackwell, on 16 bits and more.
    Row(
        architectures=("hopper", "blackwell", "rtx-blackwell"),
        inputs=("fp16", "bf16"),
        output="fp32",
        make=partial(AlignedSum, block=16, alignment_bits=25, exponent_floor=-133),
        source=Source(measured_on=("H100", "H200", "B200")),
    ),
    Row(
        architectures=("hopper", "blackwell", "rtx-blackwell"),
        inputs=("tf32",),
        output="fp32",
        make=partial(AlignedSum, block=8, alignment_bits=25, exponent_floor=-133),
        source=Source(measured_on=("H100", "H200", "B200"), limit="at K = 4 only"),
    ),
    Row(
        architectures=("hopper", "blackwell", "rtx-blackwell"),
        inputs=("fp16",),
        output="fp16",
        make=partial(AlignedSum, block=16, alignment_bits=25, exponent_floor=-21),
        source=Source(measured_on=("H100", "H200", "B200")),
    ),
    # Hopper's fp8, through wgmma.
    Row(
        architectures=("hopper",),
        inputs=_FP8,
        output="fp32",
        make=partial(AlignedSum, block=32, alignment_bits=13, exponent_floor=-133, result_bits=13),
        source=Source(measured_on=("H100", "H200"), limit="as wgmma with c = 0 only"),
    ),
    Row(
        architectures=("hopper",),
        inputs=_FP8,
        output="fp16",
        make=partial(AlignedSum, block=32, alignment_bits=13, exponent_floor=-21),
        source=_SIMULATED,
    ),
    # Blackwell's 8, 6 and 4 bits; through tcgen05.mma on the datacentre GPUs.
    Row(
        architectures=("blackwell", "rtx-blackwell"),
        inputs=_FP8_FP6_FP4,
        output="fp32",
        make=partial(AlignedSum, block=32, alignment_bits=25, exponent_floor=-133),
        source=_SIMULATED,
    ),
    Row(
        architectures=("blackwell", "rtx-blackwell"),
        inputs=_FP8_FP6_FP4,
        output="fp16",
        make=partial(AlignedSum, block=32, alignment_bits=25, exponent_floor=-21),
        source=_SIMULATED,
    ),
    # fp8 through mma.sync.
    Row(
        architectures=("hopper", "blackwell"),
        inputs=_FP8,
        output="fp32",
        variant="widened",
        make=partial(WidenedSum, block=32, alignment_bits=25, exponent_floor=-133),
        source=Source(measured_on=("H100", "H200", "B200"), in_mmasim=False),
    ),
    Row(
        architectures=("hopper", "blackwell"),
        inputs=_FP8,
        output="fp16",
        variant="widened",
        make=partial(WidenedSum, block=32, alignment_bits=25, exponent_floor=-21),
        source=Source(measured_on=("H100", "H200", "B200"), in_mmasim=False),
    ),
    # Blackwell with block scales: kind::mxf8f6f4.
    Row(
        architectures=("blackwell", "rtx-blackwell"),
        inputs=_FP8_FP6_FP4,
        output="fp32",
        scaling=Scaling(scale="ue8m0", block=32),
        make=partial(AlignedSum, block=32, alignment_bits=25, exponent_floor=-133),
        source=_SIMULATED,
    ),
    # Blackwell with block scales: kind::mxf4 and kind::mxf4nvf4.
    Row(
        architectures=("blackwell", "rtx-blackwell"),
        inputs=("e2m1",),
        output="fp32",
        variant="fp4-grouped",
        scaling=Scaling(scale="ue8m0", block=32),
        make=partial(AlignedSum, block=64, alignment_bits=35, exponent_floor=-139, group=16),
        source=_SIMULATED,
    ),
    Row(
        architectures=("blackwell", "rtx-blackwell"),
        inputs=("e2m1",),
        output="fp32",
        variant="fp4-grouped",
        scaling=Scaling(scale="ue8m0", block=16),
        make=partial(AlignedSum, block=64, alignment_bits=35, exponent_floor=-139, group=16),
        source=_SIMULATED,
    ),
    Row(
        architectures=("blackwell", "rtx-blackwell"),
        inputs=("e2m1",),
        output="fp32",
        variant="fp4-grouped",
        scaling=Scaling(scale="ue4m3", block=16),
        make=partial(AlignedSum, block=64, alignment_bits=35, exponent_floor=-139, group=16),
        source=_SIMULATED,
    ),
    # AMD CDNA.
    Row(
        architectures=("cdna1",),
        inputs=("fp16",),
        output="fp32",
        make=partial(ExactSum, block=4),
        source=_SIMULATED,
    ),
    Row(
        architectures=("cdna1",),
        inputs=("bf16",),
        output="fp32",
        make=partial(ExactSum, block=2),
        source=_SIMULATED,
    ),
    Row(
        architectures=("cdna2",),
        inputs=("fp16", "bf16"),
        output="fp32",
        make=partial(PairwiseSum, block=4),
        source=_SIMULATED,
    ),
    Row(
        architectures=("cdna2",),
        inputs=("bf16",),
        output="fp32",
        variant="legacy-bf16",
        make=partial(PairwiseSum, block=2),
        source=_SIMULATED,
    ),
    Row(
        architectures=("cdna3",),
        inputs=("fp16", "bf16"),
        output="fp32",
        make=partial(LaneSum, block=8),
        source=_SIMULATED,
    ),
    Row(
        architectures=("cdna3",),
        inputs=("tf32",),
        output="fp32",
        make=partial(LaneSum, block=4),
        source=_SIMULATED,
    ),
    Row(
        architectures=("cdna3",),
        inputs=("e4m3fnuz", "e5m2fnuz"),
        output="fp32",
        make=partial(LaneSum, block=16, lanes=2),
        source=_SIMULATED,
    ),
    Row(
        architectures=("cdna1", "cdna2", "cdna3"),
        inputs=("fp32",),
        output="fp32",
        make=_fused_multiply_adds,
        source=_SIMULATED,
    ),
]
ARCHITECTURES = list(dict.fromkeys(name for row in ROWS for name in row.architectures))

GPUS = {
    "v100": "volta",
    "t4": "turing",
    "a100": "ampere",
    "l40s": "ada",
    "h100": "hopper",
    "b200": "blackwell",
    "mi100": "cdna1",
    "mi250x": "cdna2",
    "mi300x": "cdna3",
}


def matrix_unit(
    arch: str,
    input: FormatLike,
    output: FormatLike = "fp32",
    *,
    input_b: FormatLike | None = None,
    variant: str | None = None,
    scale: str | None = None,
    scale_block: int | None = None,
) -> Unit:
    """The unit of an architecture ("hopper") or a GPU ("h100") for the given formats.

    `variant` is "widened" (fp8 through mma.sync), "m8n8k4", "legacy-bf16" or "fp4-grouped".
    `scale` is "ue8m0" or "ue4m3", one per `scale_block` values of k (32 and 16 by default).
    """
    arch = one_of("architecture", arch, [*ARCHITECTURES, *GPUS])
    a, b, result = get_format(input), get_format(input_b or input), get_format(output)
    if a != b and max(a.bits, b.bits) > 8:
        raise ValueError(
            f"input and input_b may differ only at 8 bits or fewer, not as {a} and {b}"
        )
    if scale_block and not scale:
        raise ValueError("scale_block needs a scale: 'ue8m0' or 'ue4m3'")
    scaling, scale_fields = None, {}
    if scale:
        scale = one_of("scale", scale, ["ue8m0", "ue4m3"])
        scaling = Scaling(scale, scale_block or (32 if scale == "ue8m0" else 16))
        scale_fields = {"scale": scaling.scale, "scale_block": scaling.block}
    variant = variant.lower() if isinstance(variant, str) else variant

    rows = [row for row in ROWS if GPUS.get(arch, arch) in row.architectures]
    for row in rows:
        has_inputs = a.name in row.inputs and b.name in row.inputs
        if has_inputs and (row.output, row.variant, row.scaling) == (result.name, variant, scaling):
            return row.make(a, input_b=b, output=result, **scale_fields)
    wanted = _describe(dict.fromkeys([a.name, b.name]), result.name, variant, scaling)
    known = [_describe(row.inputs, row.output, row.variant, row.scaling) for row in rows]
    raise ValueError(f"{arch} has no unit for {wanted}; it has: {listing(known)}")


def _describe(
    inputs: Iterable[str], output: str, variant: str | None, scaling: Scaling | None
) -> str:
    formats = f"{'/'.join(inputs)} to {output}"
    details = [f"variant {variant}"] if variant else []
    if scaling:
        details.append(f"{scaling.scale} per {scaling.block}")
    return f"{formats} ({', '.join(details)})" if details else formats


def _evidence(gpu: str, source: Source) -> str:
    scope = "Covers the matrix instruction, not a library's whole GEMM or other operators."
    if gpu.upper() not in source.measured_on:
        return f"Agrees with MMA-Sim; not measured on a GPU. {scope}"
    limit = f", {source.limit}" if source.limit else ""
    measured = f"Measured on the {gpu.upper()} by Khattak and Mikaitis{limit}"
    return f"{measured}; special values follow MMA-Sim. {scope}"


def gpu_units() -> Iterator[tuple[str, Unit, str]]:
    """For each GPU and input format: the profile's name, its unit, and the evidence for it."""
    plain = [row for row in ROWS if row.output == "fp32" and not row.variant and not row.scaling]
    for gpu, arch in GPUS.items():
        for row in (row for row in plain if arch in row.architectures):
            for name in row.inputs:
                yield f"{gpu}-{name}", matrix_unit(arch, FORMATS[name]), _evidence(gpu, row.source)
