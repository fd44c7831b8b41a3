"""Recipes: the scalings of a product's two operands, as each library computes them.

bf16 values often land on exact ties, so the order of a scale's divisions decides bits. That is why
each library's variant has a name of its own.
"""

from collections.abc import Sequence
from dataclasses import KW_ONLY, dataclass, replace
from typing import TypeAlias

from fakelowp._messages import unknown
from fakelowp.arithmetic.fields import check_integer, check_type, settle
from fakelowp.arithmetic.per_node.selectors import Phase
from fakelowp.arithmetic.quantization.scalings import Block, Scaling

NO_RECIPE = "none"


@dataclass(frozen=True)
class Recipe:
    """How a product's operands are quantised.

    Args:
        name: What reports call it.
        weights: The scaling of the weight, as a matrix [out, in].
        activations: That of the other operand. Without it, the weight is dequantised first.
        dequantize: Whether both are, even where the device has a unit for them.
        promotion_interval: A unit that keeps fewer bits than float32, as Hopper's for fp8 does,
            hands its sum to float32 after this many k. 0 is never: PyTorch's `use_fast_accum`.
        grad_input: For training, the recipe of the product that gives the input's gradient. Its
            `activations` are the incoming gradient.
        grad_weight: The same for the weight's gradient. Its `weights` are the layer's input.

    Example: `fl.Recipe("mine", weights=fl.Scaling("int4", 64, ["scale = amax / 7"]))`.
    """

    name: str
    _: KW_ONLY
    weights: Scaling
    activations: Scaling | None = None
    dequantize: bool = False
    promotion_interval: int = 128
    grad_input: "Recipe | None" = None
    grad_weight: "Recipe | None" = None

    def __post_init__(self) -> None:
        check_type(self, str, "name")
        check_type(self, Scaling, "weights")
        if self.activations is not None:
            check_type(self, Scaling, "activations")
        check_type(self, bool, "dequantize")
        check_integer(self, "promotion_interval", 0, 1 << 30)
        for field in "grad_input", "grad_weight":
            if (given := getattr(self, field)) is not None:
                settle(self, field, recipe := get_recipe(given))
                if recipe.trains:
                    raise ValueError(f"{field} is for one product, but {recipe} has gradients")

    @property
    def trains(self) -> bool:
        return bool(self.grad_input or self.grad_weight)

    @property
    def parts(self) -> list["Recipe"]:
        """One for each product."""
        return [recipe for recipe in (self, self.grad_input, self.grad_weight) if recipe]

    @property
    def has_state(self) -> bool:
        """Whether its own product, without those of the gradients, needs a training state."""
        return self.weights.has_state or bool(self.activations and self.activations.has_state)

    def in_phase(self, phase: Phase) -> "Recipe | None":
        """A recipe for training quantises no other product of a backward pass than its two."""
        gradients = {"grad_input": self.grad_input, "grad_weight": self.grad_weight}
        return {**gradients, "backward": None}.get(phase, self) if self.trains else self

    def __str__(self) -> str:
        return self.name


RecipeLike: TypeAlias = Recipe | str
RECIPES: dict[str, Recipe] = {}
TRAINING_RECIPES = "fp8-train", "mxfp8-train", "nvfp4-train"
MAIN_RECIPES = (
    "fp8-tensor", "fp8-row", "fp8-block", "mxfp8", "mxfp6", "mxfp4", "nvfp4", "int8", "int4-g32",
)  # fmt: skip


def get_recipe(recipe: RecipeLike) -> Recipe:
    """A built-in recipe by name, to look at or to change. A Recipe is returned as it is.

    Args:
        recipe: A name such as "nvfp4" or "fp8-row".

    Returns:
        The recipe.

    Examples:
        >>> fl.get_recipe("nvfp4").name
        'nvfp4'
    """
    if isinstance(recipe, Recipe):
        return recipe
    if not isinstance(recipe, str):
        raise TypeError(f"recipe must be a name or an fl.Recipe, not {recipe!r}")
    if recipe.lower() not in RECIPES:
        raise unknown("recipe", recipe, dict.fromkeys([*MAIN_RECIPES, *TRAINING_RECIPES, *RECIPES]))
    return RECIPES[recipe.lower()]


def _add(name: str, weights: Scaling, activations: Scaling | None) -> None:
    RECIPES[name] = Recipe(name, weights=weights, activations=activations)


def _add_for_both(name: str, scaling: Scaling) -> None:
    _add(name, scaling, scaling)


# fp8.
_FP8 = ["scale = amax / largest"]
_FP8_VARIANTS = {
    "": _FP8,
    "-torchao": ["scale = stored(amax / largest)"],
    "-te": ["multiplier = largest / amax", "scale = 1 / multiplier"],
    "-torchao-training": ["multiplier = largest / max(amax, 1e-12)", "scale = 1 / multiplier"],
    "-power-of-two": [
        "multiplier = ldexp(1, exponent(largest / max(amax, 1e-12)))",
        "scale = 1 / multiplier",
    ],
}
_GRANULARITIES: tuple[Block, ...] = "tensor", "row"
for _block in _GRANULARITIES:
    for _suffix, _steps in _FP8_VARIANTS.items():
        _add_for_both(f"fp8-{_block}{_suffix}", Scaling("e4m3", _block, _steps))
# DeepSeek-V3's.
_add("fp8-block", Scaling("e4m3", (128, 128), _FP8), Scaling("e4m3", 128, _FP8))


# MX: a power of two for every 32 values.
def _rounded_up(ideal: str) -> list[str]:
    return [f"ideal = {ideal}", "n = exponent(ideal) + (ideal > ldexp(1, exponent(ideal)))"]


def _after_rounding_amax(half_step: str) -> list[str]:
    carries = f"ldexp(amax, -exponent(amax)) >= 2 - {half_step}"
    return [f"n = exponent(amax) + ({carries}) - emax"]


_MX_EXPONENTS = {
    "": ["n = exponent(amax) - emax"],  # OCP's, under which a block's largest values may saturate.
    "-rceil": _rounded_up("amax / largest"),
    "-te": _rounded_up("amax * (1 / largest)"),
    "-even": _after_rounding_amax("eps / 2"),
}
_MX_ELEMENTS = {
    "mxfp8": "e4m3",
    "mxfp8-e5m2": "e5m2",
    "mxfp6": "e2m3",
    "mxfp6-e3m2": "e3m2",
    "mxfp4": "e2m1",
}


def _mx(element: str, exponent: Sequence[str]) -> Scaling:
    limited = "n = min(max(n, -127), 127)", "scale = ldexp(1, n)", "multiplier = ldexp(1, -n)"
    return Scaling(element, 32, [*exponent, *limited], scale_format="ue8m0")


for _suffix, _steps in _MX_EXPONENTS.items():
    for _name, _element in _MX_ELEMENTS.items():
        _add_for_both(_name + _suffix, _mx(_element, _steps))
for _name in "mxfp8", "mxfp4":  # It rounds amax to one mantissa bit, whatever the element.
    _add_for_both(
        f"{_name}-compressed-tensors", _mx(_MX_ELEMENTS[_name], _after_rounding_amax("0.25"))
    )

# NVFP4: an e4m3 scale for every 16 values, under one for the tensor. 2688 is 6 times 448.
_NVFP4_VARIANTS = {
    "": [  # torchao's.
        "tensor_scale = tensor_amax / 2688",
        "scale = round(min(max(amax / 6 / tensor_scale, 0.015625), 448), 'e4m3')",
        "multiplier = 1 / tensor_scale / scale",
    ],
    "-te": [
        "gain = 2688 / tensor_amax",
        "tensor_scale = 1 / gain",
        "scale = round(min(amax * (gain * (1 / 6)), 448), 'e4m3')",
        "multiplier = 1 / (scale * tensor_scale)",
    ],
    "-modelopt": [
        "tensor_scale = tensor_amax / 2688",
        "scale = round(min(max(amax / (6 * tensor_scale), 0.001953125), 448), 'e4m3')",
        "scale = where(amax == 0, 1, scale)",
        "divisor = scale * tensor_scale",
    ],
    "-compressed-tensors": [
        "gain = stored(2688 / tensor_amax)",
        "tensor_scale = 1 / gain",
        "scale = round(min(gain * stored(amax / 6), 448), 'e4m3')",
        "scale = where(scale == 0, 0.125, scale)",
        "divisor = scale / gain",
    ],
}
for _suffix, _steps in _NVFP4_VARIANTS.items():
    _add_for_both(f"nvfp4{_suffix}", Scaling("e2m1", 16, _steps, scale_format="ue4m3"))

# Integers, as torchao has them: the scale is in the tensor's own type.
_INT8 = ["scale = stored(max(stored(amax / 127.5), 1.1920929e-07))", "multiplier = 1 / scale"]
_add_for_both("int8", Scaling("int8", "row", _INT8))

_INT4_VARIANTS = {
    "": ["scale = stored(amax / 7.5)", "multiplier = stored(1 / scale)"],
    "-asymmetric": [
        "scale = stored(stored(high - low) / 15)",
        "zero = min(max(lowest - rint(stored(low / scale)), lowest), largest)",
        "multiplier = stored(1 / scale)",
    ],
    "-compressed-tensors": ["scale = stored(amax / 7.5)"],
}
for _suffix, _steps in _INT4_VARIANTS.items():
    _scaling = Scaling("int4", 32, _steps, in_own_type=True)
    for _group in 32, 128:
        _add(f"int4-g{_group}{_suffix}", replace(_scaling, block=_group), None)


# Training. Each product quantises its operands anew, with blocks along its own k.
def _add_training(name: str, weights: Scaling, activations: Scaling, gradients: Scaling) -> None:
    RECIPES[name] = Recipe(
        name,
        weights=weights,
        activations=activations,
        grad_input=Recipe(f"{name}.grad_input", weights=weights, activations=gradients),
        grad_weight=Recipe(f"{name}.grad_weight", weights=activations, activations=gradients),
    )


_DELAYED_STEPS = 1024  # Transformer Engine's default.
for _suffix, _history in ("", 0), ("-delayed", _DELAYED_STEPS):
    _scaling = Scaling("e4m3", "tensor", _FP8, history=_history)
    _add_training(f"fp8-train{_suffix}", _scaling, _scaling, replace(_scaling, element="e5m2"))
for _suffix in "", "-rceil", "-te":
    _scaling = RECIPES[f"mxfp8{_suffix}"].weights
    _add_training(f"mxfp8-train{_suffix}", _scaling, _scaling, _scaling)
# With square blocks, a weight has the same elements in both of its products.
_scaling = RECIPES["nvfp4"].weights
_add_training(
    "nvfp4-train",
    replace(_scaling, block=(16, 16)),
    _scaling,
    replace(_scaling, rounding="stochastic"),
)
