"""Finding a device's matrix unit by name."""

from collections.abc import Iterable, Iterator

from fakelowp._messages import listing
from fakelowp.arithmetic.devices import cpus, gpus, tenstorrent
from fakelowp.arithmetic.devices.gpus import GPUS
from fakelowp.arithmetic.devices.rows import BlockScales, UnitRow
from fakelowp.arithmetic.fields import one_of
from fakelowp.arithmetic.formats import FormatLike, get_format
from fakelowp.arithmetic.units import Unit

ROWS: list[UnitRow] = [*gpus.ROWS, *cpus.ROWS, *tenstorrent.ROWS]
ARCHITECTURES = list(dict.fromkeys(name for row in ROWS for name in row.architectures))

_EVIDENCE = cpus.EVIDENCE | tenstorrent.EVIDENCE
DEVICES = [*GPUS, *_EVIDENCE]  # Those that have built-in profiles.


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
    """A real device's matrix instruction, for the given formats.

    Args:
        arch: An architecture ("hopper", "tensix") or a GPU ("h100").
        input: The operands' format.
        output: That of c and of the result.
        input_b: The right operand's format, if it differs; both must have 8 bits or fewer.
        variant: A GPU's is "widened" (fp8 through mma.sync), "m8n8k4", "legacy-bf16" or
            "fp4-grouped". Arm's is "bfdot". Tenstorrent's are "lofi", "hifi2", "hifi3" and
            "hifi4", for 1 to 4 phases.
        scale: "ue8m0" or "ue4m3", for a unit that takes block scales.
        scale_block: The number of k that share a scale; by default 32 and 16 for those two.

    Returns:
        A unit for `fl.mma`, a profile or a rule.

    Examples:
        >>> fl.matrix_unit("h100", "e4m3").alignment_bits
        13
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
        scaling = BlockScales(scale, scale_block or (32 if scale == "ue8m0" else 16))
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
    inputs: Iterable[str], output: str, variant: str | None, scaling: BlockScales | None
) -> str:
    formats = f"{'/'.join(inputs)} to {output}"
    details = [f"variant {variant}"] if variant else []
    if scaling:
        details.append(f"{scaling.scale} per {scaling.block}")
    return f"{formats} ({', '.join(details)})" if details else formats


def device_units() -> Iterator[tuple[str, Unit, str]]:
    """For each device and input format: the profile's name, its unit, and the evidence for it."""
    yield from gpus.gpu_units()
    for device, evidence in _EVIDENCE.items():
        for row in ROWS:
            for unit in row.default_units(device):
                yield f"{device}-{unit.input}", unit, evidence


def scaled_units(device: str) -> tuple[Unit, ...]:
    """Those for two operands of one format. The later rows are the quicker, and so come first."""
    arch = GPUS.get(device, device)
    return tuple(
        row.make(get_format(name), scale=row.scaling.scale, scale_block=row.scaling.block)
        for row in reversed(ROWS)
        if row.scaling and arch in row.architectures
        for name in row.inputs
    )
