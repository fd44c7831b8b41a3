"""The matrix units of NVIDIA's and AMD's GPUs.

The parameters are findings of Khattak and Mikaitis (doi:10.1145/3830409), who measured GPUs, and
of Xie, Wang, Yang and Yang's MMA-Sim (arXiv:2511.10909). Each row of `ROWS` says which of them it
rests on. docs/unit-algorithms.md has the formulas that the parameters go into.
"""

from collections.abc import Iterator
from dataclasses import dataclass
from functools import partial
from typing import NamedTuple

from fakelowp.arithmetic.devices.rows import BlockScales, UnitRow
from fakelowp.arithmetic.formats import Format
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


@dataclass(frozen=True, kw_only=True)
class Row(UnitRow):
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
        scaling=BlockScales(scale="ue8m0", block=32),
        make=partial(AlignedSum, block=32, alignment_bits=25, exponent_floor=-133),
        source=_SIMULATED,
    ),
    # Blackwell with block scales: kind::mxf4 and kind::mxf4nvf4.
    Row(
        architectures=("blackwell", "rtx-blackwell"),
        inputs=("e2m1",),
        output="fp32",
        variant="fp4-grouped",
        scaling=BlockScales(scale="ue8m0", block=32),
        make=partial(AlignedSum, block=64, alignment_bits=35, exponent_floor=-139, group=16),
        source=_SIMULATED,
    ),
    Row(
        architectures=("blackwell", "rtx-blackwell"),
        inputs=("e2m1",),
        output="fp32",
        variant="fp4-grouped",
        scaling=BlockScales(scale="ue8m0", block=16),
        make=partial(AlignedSum, block=64, alignment_bits=35, exponent_floor=-139, group=16),
        source=_SIMULATED,
    ),
    Row(
        architectures=("blackwell", "rtx-blackwell"),
        inputs=("e2m1",),
        output="fp32",
        variant="fp4-grouped",
        scaling=BlockScales(scale="ue4m3", block=16),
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


def _evidence(gpu: str, source: Source) -> str:
    scope = "Covers the matrix instruction, not a library's whole GEMM or other operators."
    if gpu.upper() not in source.measured_on:
        return f"Agrees with MMA-Sim; not measured on a GPU. {scope}"
    limit = f", {source.limit}" if source.limit else ""
    measured = f"Measured on the {gpu.upper()} by Khattak and Mikaitis{limit}"
    return f"{measured}; special values follow MMA-Sim. {scope}"


def gpu_units() -> Iterator[tuple[str, Unit, str]]:
    """For each GPU and input format: the profile's name, its unit, and the evidence for it."""
    for gpu, arch in GPUS.items():
        for row in ROWS:
            for unit in row.default_units(arch):
                yield f"{gpu}-{unit.input}", unit, _evidence(gpu, row.source)
