"""Dot-product units: how a device multiplies and sums. docs/unit-algorithms.md has the formulas."""

from dataclasses import KW_ONLY, dataclass
from typing import Literal, TypeAlias, get_args

from fakelowp.arithmetic.fields import check_choice, check_integer, check_type, settle, whole_number
from fakelowp.arithmetic.formats import BF16, FP16, FP32, TF32, Format, check_format

Scale = Literal["ue8m0", "ue4m3"]
SCALE_MIN_EXPONENTS: dict[Scale, int] = {"ue8m0": -127, "ue4m3": -6}

# How uint8 by int8 products are summed. "saturating_pairs" is x86's vpmaddubsw: each two
# neighbouring products are added and clamped to int16, and those sums are added exactly.
IntegerUnit = Literal["exact", "saturating_pairs"]

LONGEST_BLOCK = 64
_WIDEST_MANTISSA = 11  # So that a product is exact in float32.


@dataclass(frozen=True)
class Chain:
    """One product and one addition per k, in ascending order.

    Args:
        input: The operands' format.
        product: Each product is rounded to it. With None it enters the sum exactly, as in a fused
            multiply-add.
        accumulator: Each partial sum is rounded to it.
        flush_products: Whether operands and products that are subnormal, -0 or NaN count as +0.
        flush_sums: The same for the partial sums.

    Examples:
        >>> unit = fl.Chain("fp16", accumulator="fp16")
        >>> fl.mma([[2048.0, 1.0]], [[1.0], [1.0]], None, unit).item()
        2048.0
    """

    input: Format
    _: KW_ONLY
    product: Format | None = None
    accumulator: Format = FP32
    flush_products: bool = False
    flush_sums: bool = False

    block = 1

    def __post_init__(self) -> None:
        check_format(self, "input")
        check_format(self, "accumulator")
        check_format(self, "product")
        check_type(self, bool, "flush_products", "flush_sums")
        if self.flush_products and self.product is None:
            raise ValueError("flush_products needs a product format; give product=")

    @property
    def inputs(self) -> tuple[Format, Format]:
        return self.input, self.input

    @property
    def output(self) -> Format:
        return self.accumulator


@dataclass(frozen=True)
class BlockUnit:
    """Takes `block` products at a time; each block's rounded result is the next one's c.

    `input_b` is the right operand's format, where that differs. With `flush_operands`, those that
    are subnormal in their format count as zero.
    """

    input: Format
    _: KW_ONLY
    block: int
    input_b: Format | None = None
    output: Format = FP32
    flush_operands: bool = False

    def __post_init__(self) -> None:
        check_format(self, "input")
        check_type(self, bool, "flush_operands")
        check_format(self, "input_b")
        settle(self, "input_b", None if self.input_b == self.input else self.input_b)
        check_format(self, "output")
        check_integer(self, "block", 1, LONGEST_BLOCK)
        if any(format.mantissa_bits > _WIDEST_MANTISSA for format in self.inputs):
            raise ValueError(
                f"input may have at most {_WIDEST_MANTISSA} mantissa bits; a chain takes wider ones"
            )
        if self.output not in self._outputs:
            raise ValueError(
                f"output must be {' or '.join(map(str, self._outputs))}, not {self.output}"
            )

    @property
    def _outputs(self) -> tuple[Format, ...]:
        return (FP32,)

    @property
    def inputs(self) -> tuple[Format, Format]:
        return self.input, self.input_b or self.input


@dataclass(frozen=True, kw_only=True)
class AlignedSum(BlockUnit):
    """NVIDIA's unit: the products and c are aligned, truncated, and added exactly.

    Args:
        input: The operands' format.
        block: The number of products in one step, at most 64.
        input_b: The right operand's format, if it differs.
        flush_operands: Whether subnormal operands count as zero.
        output: The format of c and of the result: fp32 or fp16.
        alignment_bits: How many bits are kept below the largest exponent among the terms.
        exponent_floor: That exponent is never taken to be less than this.
        result_bits: The mantissa bits of a block's sum; by default the output's.
        rounding: Of that sum; by default toward zero for fp32, and to nearest for fp16.
        scale: The format of the operands' scales, if the unit takes any.
        scale_block: The number of k that share a scale.
        group: With scales, so many products of 4-bit operands are first added exactly.

    Examples:
        >>> unit = fl.AlignedSum("fp16", block=4, alignment_bits=6)
        >>> fl.mma([[1.0, 2**-7]], [[1.0], [1.0]], None, unit).item()
        1.0
    """

    alignment_bits: int
    exponent_floor: int = -149
    result_bits: int = 0
    rounding: Literal["toward_zero", "nearest_even", ""] = ""
    scale: Scale | None = None
    scale_block: int = 0
    group: int = 1

    def __post_init__(self) -> None:
        super().__post_init__()
        check_integer(self, "alignment_bits", 1, 36)
        check_integer(self, "exponent_floor", -300, 0)
        check_integer(self, "result_bits", 0, self.output.mantissa_bits)
        settle(self, "result_bits", self.result_bits or self.output.mantissa_bits)
        settle(
            self,
            "rounding",
            self.rounding or ("toward_zero" if self.output == FP32 else "nearest_even"),
        )
        check_choice(self, "rounding", ["toward_zero", "nearest_even"])
        check_integer(self, "group", 1, self.block if self.scale else 1)
        check_integer(self, "scale_block", 1 if self.scale else 0, 1 << 16 if self.scale else 0)
        if self.scale is None:
            return
        check_choice(self, "scale", get_args(Scale))
        shares_a_scale = self.group if self.group > 1 else self.block
        if self.block % self.group or self.scale_block % shares_a_scale:
            raise ValueError(
                "group must divide block, and scale_block must be a multiple of group,"
                " or without one of block"
            )
        if self.group > 1 and any(format.bits > 4 for format in self.inputs):
            raise ValueError("group needs inputs of 4 bits")

    @property
    def _outputs(self) -> tuple[Format, ...]:
        return FP32, FP16

    @property
    def result(self) -> Format:
        """What a block's sum is rounded to: the output's format with `result_bits`."""
        return Format(self.output.exponent_bits, self.result_bits)


@dataclass(frozen=True, kw_only=True)
class WidenedSum(BlockUnit):
    """fp8 through `mma.sync`: two fp16 steps from +0, on alternate pairs of k; then c is added.

    Args:
        input: The operands' format.
        block: The number of products in one step, at most 64.
        input_b: The right operand's format, if it differs.
        flush_operands: Whether subnormal operands count as zero.
        output: The format of c and of the result: fp32 or fp16.
        alignment_bits: Of the two steps, as in `AlignedSum`.
        exponent_floor: Likewise.

    Examples:
        >>> fl.WidenedSum("e4m3", block=32, alignment_bits=25).step.block
        16
    """

    alignment_bits: int
    exponent_floor: int = -149

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.block % 4 or self.step.input.max < max(format.max for format in self.inputs):
            raise ValueError("block must be a multiple of 4, and fp16 must hold the inputs")

    @property
    def _outputs(self) -> tuple[Format, ...]:
        return FP32, FP16

    @property
    def step(self) -> AlignedSum:
        """The fp16 unit that takes each half of a block."""
        return AlignedSum(
            FP16,
            block=self.block // 2,
            output=self.output,
            alignment_bits=self.alignment_bits,
            exponent_floor=self.exponent_floor,
        )


@dataclass(frozen=True, kw_only=True)
class LaneSum(BlockUnit):
    """CDNA3's: products are aligned and added in `lanes` lanes, and c joins afterwards.

    Args:
        input: The operands' format.
        block: The number of products in one step, at most 64.
        input_b: The right operand's format, if it differs.
        flush_operands: Whether subnormal operands count as zero.
        output: It must be fp32.
        lanes: 1 or 2. Product k belongs to lane k mod `lanes`.

    Examples:
        >>> fl.LaneSum("bf16", block=8) == fl.matrix_unit("mi300x", "bf16")
        True
    """

    lanes: int = 1

    def __post_init__(self) -> None:
        super().__post_init__()
        check_integer(self, "lanes", 1, 2)
        if self.block % self.lanes or self.block > 32 * self.lanes:
            raise ValueError("block must be a multiple of lanes, with at most 32 products per lane")


@dataclass(frozen=True, kw_only=True)
class ExactSum(BlockUnit):
    """CDNA1's: a block's products and c are added exactly, and rounded once.

    Args:
        input: The operands' format.
        block: The number of products in one step, at most 64.
        input_b: The right operand's format, if it differs.
        flush_operands: Whether subnormal operands count as zero.
        output: It must be fp32.

    Examples:
        >>> fl.ExactSum("fp16", block=4) == fl.matrix_unit("mi100", "fp16")
        True
    """


@dataclass(frozen=True, kw_only=True)
class PairwiseSum(BlockUnit):
    """CDNA2's: a tree of float32 operations that flush subnormals.

    Args:
        input: The operands' format.
        block: The number of products in one tree: a power of two, at most 64.
        input_b: The right operand's format, if it differs.
        flush_operands: It changes nothing, since this unit always flushes them.
        output: It must be fp32.

    Examples:
        >>> fl.PairwiseSum("fp16", block=4) == fl.matrix_unit("mi250x", "fp16")
        True
    """

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.block.bit_count() != 1:
            raise ValueError(f"block must be a power of two, not {self.block}")


@dataclass(frozen=True, kw_only=True)
class _PairSum(BlockUnit):
    """Two neighbouring products are added, and then their sum to c, one pair after another."""

    block: int = 2

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.block % 2:
            raise ValueError(f"block must be even, not {self.block}")


@dataclass(frozen=True, kw_only=True)
class OddPairSum(_PairSum):
    """Arm's: each pair of products is added, and then added to c, in float32 that rounds to odd.

    Subnormal operands, products and sums become zeros of their sign. `block` is the k of one
    instruction, to which a product is padded with +0.

    Args:
        input: The operands' format.
        block: An even number.
        input_b: The right operand's format, if it differs.
        flush_operands: Whether subnormal operands become +0, whatever their sign.
        output: It must be fp32.

    Examples:
        >>> fl.OddPairSum("bf16", block=4) == fl.matrix_unit("arm-bfmmla", "bf16")
        True
    """


@dataclass(frozen=True, kw_only=True)
class FusedPairSum(_PairSum):
    """POWER10's: the exact sum of each pair of products is rounded to float32, and added to c.

    Args:
        input: The operands' format.
        block: An even number, to a multiple of which k is padded with +0.
        input_b: The right operand's format, if it differs.
        flush_operands: Whether subnormal operands count as zero.
        output: It must be fp32.

    Examples:
        >>> fl.FusedPairSum("bf16") == fl.matrix_unit("power10", "bf16")
        True
    """


@dataclass(frozen=True, kw_only=True)
class PhasedSum(BlockUnit):
    """Tenstorrent's: narrow multipliers go through a block once for each of `phases`.

    Args:
        input: The operands' format: bf16, tf32 or fp16.
        block: An instruction takes 16 products. With 32, each phase runs two before the next.
        input_b: The right operand's format, if it differs.
        flush_operands: It changes nothing, since this unit always flushes them.
        output: fp32, or bf16 unless the input is fp16.
        phases: Phase 0 multiplies the top 7 bits of the left operand by the top 5 of the right one.
            Phases 1 and 3 take the right operand's next bits instead, and 2 and 3 the left one's.
        wormhole: Whether a sum of exactly -1 in the last place comes out 2^27 times too large.

    Examples:
        >>> fl.PhasedSum("bf16", phases=[0]) == fl.matrix_unit("tensix", "bf16", variant="lofi")
        True
    """

    block: int = 16
    phases: tuple[int, ...] = (0, 1, 2, 3)
    wormhole: bool = False

    def __post_init__(self) -> None:
        super().__post_init__()
        check_type(self, bool, "wormhole")
        if self.block not in (16, 32):
            raise ValueError(f"block must be 16 or 32, not {self.block}")
        if not (set(self.inputs) <= {BF16, TF32} or set(self.inputs) == {FP16}):
            raise ValueError("input and input_b must each be bf16 or tf32, or both be fp16")
        if not isinstance(self.phases, list | tuple | range):
            raise TypeError(f"phases must be a list, such as [0, 1], not {self.phases!r}")
        phases = [whole_number("an entry of phases", phase, 0, 3) for phase in self.phases]
        if not phases or phases != sorted(set(phases)):
            raise ValueError(f"phases must have one or more entries, ascending, not {phases}")
        settle(self, "phases", tuple(phases))

    @property
    def _outputs(self) -> tuple[Format, ...]:
        return (FP32,) if self.input == FP16 else (FP32, BF16)


@dataclass(frozen=True)
class IntegerSum(BlockUnit):
    """Integers from -255 to 255, held as floats, are multiplied and summed in int32, which wraps.

    The sum is rounded once to float32, and c is then added. No order of k changes it. Any other
    operand, NaN included, makes its sums NaN.

    Args:
        input: It must be bf16, which holds those integers.
        block: It must be 1.
        input_b: It must be None.
        flush_operands: It must be false.
        output: It must be fp32.

    Examples:
        >>> fl.mma([[127.0, 127.0]], [[127.0], [-1.0]], None, fl.IntegerSum()).item()
        16002.0
    """

    input: Format = BF16
    _: KW_ONLY
    block: int = 1

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.inputs != (BF16, BF16) or self.block != 1 or self.flush_operands:
            raise ValueError("an integer sum holds its operands in bf16, and has no settings")


Unit: TypeAlias = Chain | BlockUnit
UNIT_FAMILIES: dict[str, type[Unit]] = {
    "chain": Chain,
    "aligned": AlignedSum,
    "widened": WidenedSum,
    "lanes": LaneSum,
    "exact": ExactSum,
    "pairwise": PairwiseSum,
    "odd_pairs": OddPairSum,
    "fused_pairs": FusedPairSum,
    "phased": PhasedSum,
    "integer": IntegerSum,
}
FAMILY_NAMES = {family: name for name, family in UNIT_FAMILIES.items()}


def check_unit(unit: object) -> None:
    if type(unit) not in FAMILY_NAMES:
        raise TypeError(
            f"unit must come from fl.matrix_unit, fl.Chain, fl.AlignedSum or the like, not {unit!r}"
        )


def scale_of(unit: Unit) -> Scale | None:
    return unit.scale if isinstance(unit, AlignedSum) else None
