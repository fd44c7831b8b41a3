"""A profile: the whole arithmetic of one device.

Three steps lead from a profile to what an operator sees:

1. `for_graph` settles whether tensors are rounded to their declared dtypes or to `storage`.
2. `for_node` applies the rules that select the node.
3. `resolve` picks the formats and the unit for the dtypes of the node's inputs.

A rule that asks for a dtype waits for the third step, and one with sizes until a sum begins.
"""

from collections.abc import Mapping, Sequence
from dataclasses import KW_ONLY, dataclass, field, replace
from functools import cached_property
from itertools import dropwhile
from typing import Any, Literal, get_args

import numpy as np

from fakelowp.arithmetic.attention import WHOLE_ROWS, Attention
from fakelowp.arithmetic.conversions import Conversion, Flush, Mode, Rounding
from fakelowp.arithmetic.fields import (
    check_choice,
    check_integer,
    check_name_list,
    check_type,
    settle,
)
from fakelowp.arithmetic.formats import (
    DTYPE_FORMATS,
    FORMATS,
    FP32,
    TF32,
    Format,
    check_format,
    get_format,
)
from fakelowp.arithmetic.functions import ACCURATE, Functions, check_functions
from fakelowp.arithmetic.orders import (
    SEQUENTIAL,
    Order,
    chains_of_terms,
    check_order,
)
from fakelowp.arithmetic.per_node.numerics import (
    GENERAL,
    Bias,
    Divide,
    Numerics,
    Variance,
)
from fakelowp.arithmetic.per_node.resolution import changed_by, numerics_of
from fakelowp.arithmetic.per_node.rules import Rule
from fakelowp.arithmetic.per_node.selectors import (
    NodeLabels,
    Phase,
    Select,
    Selectors,
    Sizes,
    get_selects,
)
from fakelowp.arithmetic.quantization.methods import Method, method_for
from fakelowp.arithmetic.quantization.recipes import NO_RECIPE, Recipe, RecipeLike, get_recipe
from fakelowp.arithmetic.units import IntegerUnit, Unit, check_unit, scale_of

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
        scaled_units: The units that take a scale for each block, for recipes.
        recipe: Every product is quantised by it; `quantized` gives it to those with a weight.
        tf32: Whether float32 products take the unit `units["tf32"]`.
        tf32_rounding: How operands become tf32. PTX's `cvt.rna` is "nearest_away".
        integer_unit: uint8 by int8 products are "exact", or add "saturating_pairs" as AVX2 does.
        rules: Exceptions for some nodes; see `fl.Rule`.
        saturate: Whether values beyond the range of a format become its largest value.
        saturate_constants: Whether a graph's finite constants do so in any case.
        load_rounding: The mode in which inputs and weights are rounded; see `fl.round`.
        load_flush: Subnormal inputs stay ("none"), or become a "signed" or a "positive" zero.
        store_rounding: The mode in which results are rounded. "stochastic" takes its seed from an
            `fl.TrainingState`.
        store_flush: What becomes of subnormal results.
        sums: The order of reductions, pools, softmax and the norms; see `fl.orders`.
        products: The order of k in a product. The next three are short for the usual ones.
        split_k: k is dealt into this many contiguous parts, which are added in order in float32.
        split_k_tile: Parts are whole tiles of this many k; 0 is the unit's block.
        promotion_interval: Each part restarts from +0 after this many products; 0 is never.
        bias: It joins after the sum, in the "epilogue", or starts it, as the "accumulator".
        functions: Elementary functions by name: an `fl.Table`, `fl.Steps`, or the name of a
            registered function. The others are accurate.
        divide: "exact", or a multiplication by the function "reciprocal".
        variance: In "two_pass", in "one_pass" from the mean square, or by "welford".
        attention: Its tiles and roundings; see `fl.Attention`.
        operators: The name of a registered set of implementations; see `fl.ops.implementation`.
        fusions: The names of registered fusions, which change results; see `fl.ops.fusion`.
        legacy: The meaning that files of format version 1 have: every float is rounded to
            `storage`, in any graph. Like `evidence`, it does not count in comparisons.
        evidence: What the profile's claims rest on.

    Examples:
        >>> mine = fl.Profile("mine", "fp16", fl.Chain("fp16"), saturate=True)
        >>> fl.matmul([300.0], [300.0], profile=mine).item()
        65504.0
    """

    name: str
    storage: Format
    unit: Unit
    _: KW_ONLY
    dtypes: Dtypes = "auto"
    units: tuple[tuple[Format, Unit], ...] = ()
    scaled_units: tuple[Unit, ...] = ()
    recipe: Recipe | None = None
    tf32: bool = False
    tf32_rounding: Tf32Rounding = "nearest_even"
    integer_unit: IntegerUnit = "exact"
    rules: tuple[Rule, ...] = ()
    saturate: bool = False
    saturate_constants: bool = True
    load_rounding: Mode = "nearest_even"
    load_flush: Flush = "none"
    store_rounding: Rounding = "nearest_even"
    store_flush: Flush = "none"
    sums: Order = SEQUENTIAL
    products: Order = SEQUENTIAL
    split_k: int = 1
    split_k_tile: int = 0
    promotion_interval: int = 0
    bias: Bias = "epilogue"
    functions: Functions = ()
    divide: Divide = "exact"
    variance: Variance = "two_pass"
    attention: Attention = WHOLE_ROWS
    operators: str = GENERAL
    fusions: tuple[str, ...] = ()
    legacy: bool = field(default=False, compare=False)
    evidence: str = field(default="", compare=False)

    def __post_init__(self) -> None:
        check_format(self, "storage")
        check_type(self, str, "name", "evidence", "operators")
        check_type(self, bool, "saturate", "saturate_constants", "tf32", "legacy")
        check_choice(self, "dtypes", get_args(Dtypes))
        check_choice(self, "tf32_rounding", get_args(Tf32Rounding))
        check_choice(self, "integer_unit", get_args(IntegerUnit))
        settle(self, "operators", self.operators.lower())
        check_name_list(self, "fusions")
        check_choice(self, "bias", get_args(Bias))
        for side, modes in ("load", Mode), ("store", Rounding):
            check_choice(self, f"{side}_rounding", get_args(modes))
            check_choice(self, f"{side}_flush", get_args(Flush))
        check_functions(self, "functions")
        settle(self, "functions", tuple(pair for pair in self.functions if pair[1] != ACCURATE))
        check_choice(self, "divide", get_args(Divide))
        check_choice(self, "variance", get_args(Variance))
        check_type(self, Attention, "attention")
        self._check_orders()
        self._check_units()
        self._check_rules()

    def _check_orders(self) -> None:
        check_order(self, "sums")
        check_order(self, "products")
        check_integer(self, "split_k", 1, 1 << 16)
        check_integer(self, "split_k_tile", 0, 1 << 30)
        check_integer(self, "promotion_interval", 0, 1 << 30)
        if self.products != SEQUENTIAL and (self.split_k > 1 or self.promotion_interval):
            raise ValueError("products is an order of k already; leave out split_k and the like")
        if any(chain.accumulator for chain in chains_of_terms(self.products)):
            raise ValueError("products: the unit adds a chain's terms; give it the accumulator")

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
                raise ValueError("this unit cannot have a scale: list scaled ones in scaled_units")
        scaled = self.scaled_units
        if not isinstance(scaled, list | tuple) or not all(map(scale_of, scaled)):
            raise ValueError("scaled_units must be a list of units that have a scale")
        settle(self, "scaled_units", tuple(self.scaled_units))
        if self.recipe is not None:
            is_none = isinstance(self.recipe, str) and self.recipe == NO_RECIPE
            settle(self, "recipe", None if is_none else get_recipe(self.recipe))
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
            changed_by(self, [rule])

    def with_rules(self, *rules: Rule) -> "Profile":
        """The same profile, with these rules after its own."""
        return replace(self, rules=(*self.rules, *rules)) if rules else self

    def quantized(self, recipe: RecipeLike, skip: Selectors = ()) -> "Profile":
        """The same profile, with the products that have a weight quantised: in the forward pass,
        and under a recipe for training also in the backward pass.

        Args:
            recipe: A name such as "nvfp4", or an `fl.Recipe`.
            skip: Selectors of nodes or modules to leave as they are.

        Example: `fl.get_profile("b200").quantized("nvfp4", skip=["lm_head"])`.
        """
        recipe = get_recipe(recipe)
        with_weight = Select(weight=True, phase=None if recipe.trains else "forward")
        return replace(self, name=f"{self.name}+{recipe}").with_rules(
            Rule(with_weight, name=f"{recipe} for products with a weight", recipe=recipe),
            *(Rule(where, recipe=NO_RECIPE) for where in get_selects(skip)),
        )

    def method_of(self, recipe: Recipe) -> Method:
        """Where this device applies the recipe's scales."""
        return method_for(recipe, [self.unit, *dict(self.units).values(), *self.scaled_units])

    def keeping_fp32(self, selectors: Selectors) -> "Profile":
        """The same profile, with a rule that keeps what each selector names in float32."""
        return self.with_rules(*map(Rule.keep_fp32, get_selects(selectors)))

    def for_graph(self, declares_16_bits: bool) -> "Profile":
        """Settles "auto": a 16-bit model keeps its dtypes, as no device rounds its float32."""
        follows = declares_16_bits and self.dtypes == "auto" and not self.legacy
        return self._as_declared if follows else self

    @cached_property
    def _as_declared(self) -> "Profile":
        return replace(self, dtypes="declared")

    def for_node(self, node: NodeLabels) -> "Profile":
        """The profile that holds for this node. Its only rules wait for the node's operands."""
        profile = self._with_rules_for(node)
        return profile if node.phase == "forward" else profile._in_phase(node.phase)

    def _in_phase(self, phase: Phase) -> "Profile":
        """The profile with each recipe for training replaced by its part for this phase."""

        def part(recipe: RecipeLike | None) -> Any:
            return recipe.in_phase(phase) or NO_RECIPE if isinstance(recipe, Recipe) else recipe

        if not self.trains:
            return self
        if phase not in self._by_phase:
            rules = tuple(replace(rule, recipe=part(rule.recipe)) for rule in self.rules)
            self._by_phase[phase] = replace(self, recipe=part(self.recipe), rules=rules)
        return self._by_phase[phase]

    @cached_property
    def _by_phase(self) -> dict[Phase, "Profile"]:
        return {}

    def _with_rules_for(self, node: NodeLabels) -> "Profile":
        if not self.rules:
            return self
        chosen = tuple(i for i, rule in enumerate(self.rules) if rule.where.matches(node))
        if chosen not in self._by_rules:
            rules = [self.rules[i] for i in chosen]
            settled = changed_by(self, [rule for rule in rules if not rule.where.waits])
            # Those that follow a waiting rule apply again after it, so that the last still wins.
            waiting = dropwhile(lambda rule: not rule.where.waits, rules)
            self._by_rules[chosen] = settled.with_rules(
                *(replace(rule, where=rule.where.on_operands) for rule in waiting)
            )
        return self._by_rules[chosen]

    @cached_property
    def _without_rules(self) -> "Profile":
        return replace(self, rules=()) if self.rules else self

    @cached_property
    def _by_rules(self) -> dict[tuple[int, ...], "Profile"]:
        return {}

    def resolve(
        self, node: NodeLabels = _UNLABELLED, dtypes: Sequence[np.dtype[Any]] = ()
    ) -> Numerics:
        """The arithmetic of a node whose float inputs have these dtypes, a product's two first."""
        profile, key = self.for_node(node), tuple(dtypes)
        if key not in profile._by_dtypes:
            formats = tuple(DTYPE_FORMATS.get(dtype, FP32) for dtype in key)
            numerics = profile._for_operands(formats, None)
            if any(rule.where.has_sizes for rule in profile.rules):
                numerics = numerics._replace(by_sizes=_BySizes(profile, formats))
            profile._by_dtypes[key] = numerics
        return profile._by_dtypes[key]

    def _for_operands(self, formats: tuple[Format, ...], sizes: Sizes | None) -> Numerics:
        first = formats[0] if formats else None
        chosen = tuple(
            i for i, rule in enumerate(self.rules) if rule.where.matches_operands(first, sizes)
        )
        if (chosen, formats) not in self._by_operands:
            changed = changed_by(self, [self.rules[i] for i in chosen]) if chosen else self
            self._by_operands[chosen, formats] = numerics_of(changed, formats)
        return self._by_operands[chosen, formats]

    @cached_property
    def _by_operands(self) -> dict[tuple[tuple[int, ...], tuple[Format, ...]], Numerics]:
        return {}

    @cached_property
    def _by_dtypes(self) -> dict[tuple[np.dtype[Any], ...], Numerics]:
        return {}

    @property
    def rounds_float32(self) -> bool:
        """Whether tensors that are declared float32 are rounded to something narrower."""
        return self.dtypes != "declared" and self.storage != FP32

    @property
    def selects_weights(self) -> bool:
        """Whether it has to know which operand of a product is a weight."""
        return bool(self._recipes) or any(rule.where.weight is not None for rule in self.rules)

    @cached_property
    def _recipes(self) -> list[Recipe]:
        given = self.recipe, *(rule.recipe for rule in self.rules)
        return [recipe for recipe in given if isinstance(recipe, Recipe)]

    @property
    def trains(self) -> bool:
        """Whether any of its recipes has others for the gradients."""
        return any(recipe.trains for recipe in self._recipes)

    @property
    def stores_stochastically(self) -> bool:
        """Whether any node's results are rounded stochastically."""
        modes = self.store_rounding, *(rule.store_rounding for rule in self.rules)
        return "stochastic" in (str(mode).lower() for mode in modes)

    @property
    def has_state(self) -> bool:
        """Whether results depend on an `fl.TrainingState`."""
        parts = (part for recipe in self._recipes for part in recipe.parts)
        return self.stores_stochastically or any(part.has_state for part in parts)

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


@dataclass(frozen=True)
class _BySizes:
    """Numerics by a sum's sizes. Unlike a closure, it equals another for the same arithmetic."""

    profile: Profile
    formats: tuple[Format, ...]

    def __call__(self, sizes: Sizes) -> Numerics:
        return self.profile._for_operands(self.formats, sizes)
