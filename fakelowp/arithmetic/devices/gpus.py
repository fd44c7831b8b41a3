"""The matrix units of NVIDIA's and AMD's GPUs.

The parameters are findings of Khattak and Mikaitis (doi:10.1145/3830409), who measured GPUs, and
of Xie, Wang, Yang and Yang's MMA-Sim (arXiv:2511.10909).
"""

from collections.abc import Callable, Iterator
from functools import partial
from typing import NamedTuple

from fakelowp._messages import listing
from fakelowp.arithmetic.fields import one_of
from fakelowp.arithmetic.formats import FORMATS, FormatLike, get_format
from fakelowp.arithmetic.units import (
    AlignedSum,
    Chain,
    ExactSum,
    LaneSum,
    PairwiseSum,
    Unit,
    WidenedSum,
)


class Row(NamedTuple):
    """The first two fields list names."""

    architectures: str
    inputs: str
    output: str
    make: Callable[..., Unit]
    variant: str | None = None
    scaling: tuple[str, int] | None = None


def _aligned(block: int, bits: int, floor: int, **more: object) -> Callable[..., Unit]:
    return partial(AlignedSum, block=block, alignment_bits=bits, exponent_floor=floor, **more)  # type: ignore[arg-type]


_FP8, _FNUZ, _NARROW = "e4m3 e5m2", "e4m3fnuz e5m2fnuz", "e4m3 e5m2 e3m2 e2m3 e2m1"
_BLACKWELLS = "blackwell rtx-blackwell"

ROWS = [
    Row("volta", "fp16", "fp32", _aligned(4, 23, -131)),
    Row("volta", "fp16", "fp16", _aligned(4, 23, -19)),
    Row("turing", "fp16", "fp32", _aligned(4, 23, -131), "m8n8k4"),
    Row("turing", "fp16", "fp16", _aligned(4, 23, -19), "m8n8k4"),
    Row("turing", "fp16", "fp32", _aligned(8, 24, -132)),
    Row("turing ampere ada", "fp16", "fp16", _aligned(8, 24, -20)),
    Row("ampere ada", "fp16 bf16", "fp32", _aligned(8, 24, -132)),
    Row("ampere ada", "tf32", "fp32", _aligned(4, 24, -132)),
    Row("ada", _FP8, "fp32", _aligned(16, 13, -132, result_bits=13)),
    Row("ada", _FP8, "fp16", _aligned(16, 13, -20)),
    Row(f"hopper {_BLACKWELLS}", "fp16 bf16", "fp32", _aligned(16, 25, -133)),
    Row(f"hopper {_BLACKWELLS}", "tf32", "fp32", _aligned(8, 25, -133)),
    Row(f"hopper {_BLACKWELLS}", "fp16", "fp16", _aligned(16, 25, -21)),
    Row("hopper", _FP8, "fp32", _aligned(32, 13, -133, result_bits=13)),
    Row("hopper", _FP8, "fp16", _aligned(32, 13, -21)),
    Row(_BLACKWELLS, _NARROW, "fp32", _aligned(32, 25, -133)),
    Row(_BLACKWELLS, _NARROW, "fp16", _aligned(32, 25, -21)),
    *(
        Row(
            "hopper blackwell",
            _FP8,
            output,
            partial(WidenedSum, block=32, alignment_bits=25, exponent_floor=floor),
            "widened",
        )
        for output, floor in [("fp32", -133), ("fp16", -21)]
    ),
    Row(_BLACKWELLS, _NARROW, "fp32", _aligned(32, 25, -133), None, ("ue8m0", 32)),
    *(
        Row(_BLACKWELLS, "e2m1", "fp32", _aligned(64, 35, -139, group=16), "fp4-grouped", scaling)
        for scaling in [("ue8m0", 32), ("ue8m0", 16), ("ue4m3", 16)]
    ),
    Row("cdna1", "fp16", "fp32", partial(ExactSum, block=4)),
    Row("cdna1", "bf16", "fp32", partial(ExactSum, block=2)),
    Row("cdna2", "fp16 bf16", "fp32", partial(PairwiseSum, block=4)),
    Row("cdna2", "bf16", "fp32", partial(PairwiseSum, block=2), "legacy-bf16"),
    Row("cdna3", "fp16 bf16", "fp32", partial(LaneSum, block=8)),
    Row("cdna3", "tf32", "fp32", partial(LaneSum, block=4)),
    Row("cdna3", _FNUZ, "fp32", partial(LaneSum, block=16, lanes=2)),
    Row("cdna1 cdna2 cdna3", "fp32", "fp32", lambda input, **_: Chain(input)),
]
ARCHITECTURES = list(dict.fromkeys(name for row in ROWS for name in row.architectures.split()))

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

# The inputs for which measurements on that GPU exist, with fp32 output; and what limits them.
_MEASURED = {
    "v100": {"fp16": ""},
    "a100": dict.fromkeys(["fp16", "bf16", "tf32"], ""),
    "l40s": dict.fromkeys(["fp16", "bf16", "tf32", "e4m3", "e5m2"], ""),
    "h100": {"fp16": "", "bf16": "", "tf32": ", at K = 4 only"}
    | dict.fromkeys(_FP8.split(), ", as wgmma with c = 0 only"),
    "b200": {"fp16": "", "bf16": "", "tf32": ", at K = 4 only"},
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
    scale = scale and one_of("scale", scale, ["ue8m0", "ue4m3"])
    scaling = (scale, scale_block or (32 if scale == "ue8m0" else 16)) if scale else None
    variant = variant.lower() if isinstance(variant, str) else variant
    rows = [row for row in ROWS if GPUS.get(arch, arch) in row.architectures.split()]
    for row in rows:
        if {a.name, b.name} <= set(row.inputs.split()) and (
            row.output,
            row.variant,
            row.scaling,
        ) == (result.name, variant, scaling):
            scaled = {"scale": scaling[0], "scale_block": scaling[1]} if scaling else {}
            return row.make(a, input_b=b, output=result, **scaled)
    wanted = _describe(
        Row("", " ".join(dict.fromkeys([a.name, b.name])), result.name, Chain, variant, scaling)
    )
    raise ValueError(
        f"{arch} has no unit for {wanted}; it has: {listing(list(map(_describe, rows)))}"
    )


def _describe(row: Row) -> str:
    extras = [f"variant {row.variant}"] if row.variant else []
    extras += [f"{row.scaling[0]} per {row.scaling[1]}"] if row.scaling else []
    return f"{'/'.join(row.inputs.split())} to {row.output}" + (
        f" ({', '.join(extras)})" if extras else ""
    )


def gpu_units() -> Iterator[tuple[str, Unit, str]]:
    """For each GPU and input format: the profile's name, its unit, and the evidence for it."""
    for gpu, arch in GPUS.items():
        plain = (
            row
            for row in ROWS
            if arch in row.architectures.split()
            and (row.output, row.variant, row.scaling) == ("fp32", None, None)
        )
        for name in (name for row in plain for name in row.inputs.split()):
            limit = _MEASURED.get(gpu, {}).get(name)
            source = (
                "Agrees with MMA-Sim; not measured on a GPU."
                if limit is None
                else f"Measured on the {gpu.upper()} by Khattak and Mikaitis{limit};"
                " special values follow MMA-Sim."
            )
            yield (
                f"{gpu}-{name}",
                matrix_unit(arch, FORMATS[name]),
                f"{source} Covers the matrix instruction,"
                " not a library's whole GEMM or other operators.",
            )
