"""A profile: the whole arithmetic of one device.

Three steps lead from a profile to what an operator sees:

1. `for_graph` settles whether tensors are rounded to their declared dtypes or to `storage`.
2. `for_node` applies the rules that select the node.
3. `resolve` picks the formats and the unit for the dtypes of the node's inputs.
"""

from collections.abc import Mapping, Sequence
from dataclasses import KW_ONLY, dataclass, field, replace
from functools import cached_property
from typing import Any, Literal, get_args

import numpy as np

from fakelowp.arithmetic.conversions import Conversion
from fakelowp.arithmetic.fields import (
    check_choice,
    check_choices,
    check_integer,
    check_type,
    settle,
)
from fakelowp.arithmetic.formats import (
    BF16,
    DTYPE_FORMATS,
    FORMATS,
    FP16,
    FP32,
    TF32,
    Format,
    check_format,
    get_format,
)
from fakelowp.arithmetic.numerics import Bias, Numerics, OperatorSet, ResultRule
from fakelowp.arithmetic.rules import Rule, combined_changes
from fakelowp.arithmetic.selectors import NodeLabels, Selectors, get_selects
from fakelowp.arithmetic.units import BlockUnit, Chain, Unit, check_unit, scale_of

Fusion = Literal["tanh-quantize", "dequantize-swish-quantize"]
Dtypes = Literal["auto", "declared", "storage"]
Tf32Rounding = Literal["nearest_even", "nearest_away", "toward_zero"]

_UNLABELLED = NodeLabels()


@dataclass(frozen=True)
class Profile:
    """Operators round their inputs and outputs; dot products go through a unit.

    Args:
        name: What reports call it.
        storage: The format that a float32 model is cast to.
        unit: The dot-product unit for operands in that format.
        dtypes: With "declared", each tensor is rounded to its own dtype, and with "storage" to
            `storage`. "auto" is the first for a graph that has 16-bit floats, else the second.
        units: The units for operands of other formats, by format. The rest take float32 chains.
        tf32: Whether float32 products take the unit `units["tf32"]`.
        tf32_rounding: How operands become tf32. PTX's `cvt.rna` is "nearest_away".
        rules: Exceptions for some nodes; see `fl.Rule`.
        saturate: Whether values beyond the range of a format become its largest value.
        saturate_constants: Whether a graph's finite constants do so in any case.
        sum_block: Longer sums, other than dot products, add blocks of this many terms, and then
            the blocks' sums in the same way. With 0, every sum is one chain.
        split_k: k is dealt into this many contiguous parts, which are added in order in float32.
        split_k_tile: Parts are whole tiles of this many k; 0 is the unit's block.
        promotion_interval: Each part restarts from +0 after this many products; 0 is never.
        bias: It joins after the sum, in the "epilogue", or starts it, as the "accumulator".
        operators: A device's own definitions of some operators.
        fusions: Those of a device's fusions that change results.
        legacy: The meaning that files of format version 1 have: every float is rounded to
            `storage`, in any graph. Like `evidence`, it does not count in comparisons.
        evidence: What the profile's claims rest on.
    """

    name: str
    storage: Format
    unit: Unit
    _: KW_ONLY
    dtypes: Dtypes = "auto"
    units: tuple[tuple[Format, Unit], ...] = ()
    tf32: bool = False
    tf32_rounding: Tf32Rounding = "nearest_even"
    rules: tuple[Rule, ...] = ()
    saturate: bool = False
    saturate_constants: bool = True
    sum_block: int = 0
    split_k: int = 1
    split_k_tile: int = 0
    promotion_interval: int = 0
    bias: Bias = "epilogue"
    operators: OperatorSet = "general"
    fusions: tuple[Fusion, ...] = ()
    legacy: bool = field(default=False, compare=False)
    evidence: str = field(default="", compare=False)

    def __post_init__(self) -> None:
        check_format(self, "storage")
        check_type(self, str, "name", "evidence")
        check_type(self, bool, "saturate", "saturate_constants", "tf32", "legacy")
        check_choice(self, "dtypes", get_args(Dtypes))
        check_choice(self, "tf32_rounding", get_args(Tf32Rounding))
        check_choice(self, "operators", get_args(OperatorSet))
        check_choices(self, "fusions", get_args(Fusion))
        if self.operators == "nnpi" and self.storage != FP16:
            raise ValueError(f"operators = 'nnpi' needs storage fp16, not {self.storage}")
        check_choice(self, "bias", get_args(Bias))
        check_integer(self, "sum_block", 0, 1 << 30)
        if self.sum_block == 1:
            raise ValueError("sum_block must be at least 2, or 0 for no blocks")
        check_integer(self, "split_k", 1, 1 << 16)
        check_integer(self, "split_k_tile", 0, 1 << 30)
        check_integer(self, "promotion_interval", 0, 1 << 30)
        self._check_units()
        self._check_rules()

    def _check_units(self) -> None:
        if not isinstance(self.units, Mapping | tuple):
            raise TypeError(f"units must map formats to units, not {self.units!r}")
        try:
            by_format = {get_format(format): unit for format, unit in dict(self.units).items()}
        except ValueError as error:
            raise ValueError(f"units: {error}") from None
        if unnamed := [format for format in by_format if format.name not in FORMATS]:
            raise ValueError(f"units are for the formats that tensors have, not for {unnamed[0]}")
        settle(self, "units", tuple(sorted(by_format.items(), key=lambda pair: pair[0].name)))
        for unit in self.unit, *by_format.values():
            check_unit(unit)
            if scale_of(unit):
                raise ValueError(
                    "a profile's unit cannot have a scale, as graphs carry none; use fl.mma"
                )
        for name in "split_k_tile", "promotion_interval":
            if getattr(self, name) % self.unit.block:
                raise ValueError(
                    f"{name} must be a multiple of the unit's block, {self.unit.block}"
                )
        if self.tf32 and TF32 not in by_format:
            raise ValueError(f"tf32 is set, but {self.name} has no unit for tf32")

    def _check_rules(self) -> None:
        rules = self.rules
        if not isinstance(rules, list | tuple) or not all(isinstance(r, Rule) for r in rules):
            raise TypeError(f"rules must be a list of fl.Rule, not {rules!r}")
        settle(self, "rules", tuple(rules))
        for rule in {repr(rule.changes): rule for rule in rules}.values():
            self._changed_by([rule])

    def with_rules(self, *rules: Rule) -> "Profile":
        """The same profile, with these rules after its own."""
        return replace(self, rules=(*self.rules, *rules)) if rules else self

    def keeping_fp32(self, selectors: Selectors) -> "Profile":
        """The same profile, with a rule that keeps what each selector names in float32."""
        return self.with_rules(*map(Rule.keep_fp32, get_selects(selectors)))

    def for_graph(self, declares_16_bits: bool) -> "Profile":
        """No device rounds the float32 islands of a 16-bit model, so "auto" follows its dtypes."""
        follows = declares_16_bits and self.dtypes == "auto" and not self.legacy
        return self._as_declared if follows else self

    @cached_property
    def _as_declared(self) -> "Profile":
        return replace(self, dtypes="declared")

    def for_node(self, node: NodeLabels) -> "Profile":
        """The profile without rules that holds for this node."""
        if not self.rules:
            return self
        chosen = tuple(i for i, rule in enumerate(self.rules) if rule.where.matches(node))
        if chosen not in self._by_rules:
            self._by_rules[chosen] = self._changed_by([self.rules[i] for i in chosen])
        return self._by_rules[chosen]

    @cached_property
    def _without_rules(self) -> "Profile":
        return replace(self, rules=()) if self.rules else self

    @cached_property
    def _by_rules(self) -> dict[tuple[int, ...], "Profile"]:
        return {}

    def _changed_by(self, rules: Sequence[Rule]) -> "Profile":
        changes = combined_changes(rules)
        storage, unit = changes.get("storage"), changes.get("unit")
        implied: dict[str, Any] = {"rules": ()}
        if storage and storage != FP16:
            implied |= {"operators": "general", "fusions": ()}
        if storage:
            implied |= {"dtypes": "storage", "unit": self._unit_for(storage, tf32=False)}
        if storage == FP32:
            implied |= {"saturate": False}
        if unit:
            units = {format: own for format, own in self.units if format == TF32}
            implied |= {"units": units | dict.fromkeys([FP32, FP16, BF16], unit), "tf32": False}
        try:
            return replace(self, **implied | changes)
        except (ValueError, TypeError) as error:
            names = " with ".join(repr(str(rule)) for rule in rules)
            raise type(error)(f"the rule {names}: {error}") from None

    def resolve(
        self, node: NodeLabels = _UNLABELLED, dtypes: Sequence[np.dtype[Any]] = ()
    ) -> Numerics:
        """The arithmetic of a node whose float inputs have these dtypes, a product's two first."""
        profile, key = self.for_node(node), tuple(dtypes)
        if key not in profile._by_dtypes:
            profile._by_dtypes[key] = profile._numerics([DTYPE_FORMATS.get(d, FP32) for d in key])
        return profile._by_dtypes[key]

    @cached_property
    def _by_dtypes(self) -> dict[tuple[np.dtype[Any], ...], Numerics]:
        return {}

    def _numerics(self, formats: Sequence[Format]) -> Numerics:
        results: ResultRule
        if self.dtypes == "declared":
            # Inputs of several dtypes are all exact in float32, and the result's dtype rounds it.
            storage = formats[0] if len(set(formats)) == 1 else FP32
            results, unit = "declared", self._unit_for_pair(*[*formats, *formats, FP32, FP32][:2])
        else:
            storage = self.storage
            results = "widened" if self.widens else "stored"
            unit = self._unit_for(FP32, tf32=True) if self.tf32 and storage == FP32 else self.unit

        def saturates(format: Format) -> bool:
            return self.saturate and (format != FP32 or results != "declared")

        a, b = (Conversion(format, saturates(format) or format.bits <= 8) for format in unit.inputs)
        return Numerics(
            storage=Conversion(storage, saturates(storage)),
            results=results,
            saturate_results=self.saturate and results == "declared",
            unit=unit,
            operands=(a, b),
            operand_rounding=self.tf32_rounding if unit.input == TF32 else "nearest_even",
            saturate_constants=self.saturate_constants,
            split_k=self.split_k,
            split_k_tile=self.split_k_tile,
            promotion_interval=self.promotion_interval,
            bias=self.bias,
            sum_block=self.sum_block,
            operators=self.operators if storage == self.storage else "general",
        )

    def _unit_for(self, format: Format, tf32: bool) -> Unit:
        if tf32 and format == FP32:
            return dict(self.units)[TF32]
        return self.unit if format == self.storage else dict(self.units).get(format, Chain(format))

    def _unit_for_pair(self, a: Format, b: Format) -> Unit:
        unit = self._unit_for(a, self.tf32)
        if a == b:
            return unit
        if max(a.bits, b.bits) <= 8 and isinstance(unit, BlockUnit) and b in dict(self.units):
            return replace(unit, input_b=b)
        return self._unit_for(FP32, self.tf32)

    @property
    def rounds_float32(self) -> bool:
        """Whether tensors that are declared float32 are rounded to something narrower."""
        return self.dtypes != "declared" and self.storage != FP32

    @property
    def widens(self) -> bool:
        """Whether a result that is declared in 16 bits passes on in float32."""
        return self.dtypes == "storage" and not self.legacy

    @property
    def cuts_k(self) -> bool:
        return self._without_rules.resolve().cuts_k

    @property
    def to_storage(self) -> Conversion:
        """How a float32 tensor is rounded, where no rule applies."""
        return self._without_rules.resolve().storage

    @property
    def to_operands(self) -> tuple[Conversion, Conversion]:
        """How the two float32 operands of a dot product enter the unit, where no rule applies."""
        return self._without_rules.resolve().operands

    def __str__(self) -> str:
        return self.name

    def __getstate__(self) -> dict[str, Any]:
        """Without the caches, so that a pickle does not depend on what the profile has run."""
        return {key: value for key, value in vars(self).items() if not key.startswith("_")}
