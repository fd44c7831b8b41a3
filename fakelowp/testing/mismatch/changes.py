"""The ways in which real devices depart from a profile, the commonest first."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, fields, is_dataclass, replace
from functools import cache, partial
from typing import Any, Literal

import numpy as np
import onnx_ir as ir

from fakelowp.arithmetic.attention import WHOLE_ROWS, Attention
from fakelowp.arithmetic.devices.matrix_units import device_units
from fakelowp.arithmetic.formats import BF16, FORMATS, FP16, FP32, TF32, Format
from fakelowp.arithmetic.orders import SEQUENTIAL, Blocks, Halves, Lanes, Neighbours, Order, Parts
from fakelowp.arithmetic.per_node.numerics import Numerics
from fakelowp.arithmetic.units import Chain, ExactSum, Unit
from fakelowp.graph.nodes import operator_of
from fakelowp.testing.mismatch.parts import Part
from fakelowp.testing.mismatch.products import Product

# Where a rounding is left out: on reading a part's inputs, between its nodes, or on its results.
Skip = Literal["inputs", "between", "results"]

_MODES = {
    "toward_zero": "truncation",
    "nearest_away": "rounding of ties away from zero",
    "up": "rounding up",
    "down": "rounding down",
    "odd": "rounding to odd",
}
_SPLITS = 2, 4, 8, 3, 16, 5, 6, 7, 32
_SPLIT_TILES = 32, 64
_LENGTHS = [1 << n for n in range(12, 0, -1)]
_ACCUMULATED = 1, 4, 8, 16, 32, 64  # Terms that are summed in float32 before each narrow addition.
_LANES = 2, 4, 8, 16, 32
_KEY_TILES = 16, 32, 64, 128
_WIDEST_BLOCK_INPUT = TF32.mantissa_bits
_ALL_OF_K = 1 << 30


@dataclass(frozen=True, eq=False)
class Change:
    """One departure. Two go together only if they are of different kinds.

    Attributes:
        words: What the differences are, if it is the only change; its `settings` may say enough.
        settings: New values for fields of the profile.
        skips: Roundings that are left out.
        at_edges: The inputs and the results are rounded as the unchanged profile has it.
        operands: Alters a lone product.
        in_float64: A lone product is summed in float64.
    """

    kind: str
    words: str = ""
    settings: Mapping[str, Any] = field(default_factory=dict)
    skips: Sequence[Skip] = ()
    at_edges: bool = False
    operands: Callable[[Product], Product] | None = None
    in_float64: bool = False

    @property
    def needs_product(self) -> bool:
        return self.in_float64 or self.operands is not None

    @property
    def is_profile(self) -> bool:
        """Whether a profile can say all of it."""
        return not (self.skips or self.at_edges or self.needs_product)

    def __str__(self) -> str:
        if not self.is_profile:
            return self.words
        return ", ".join(f"{name} = {_spelt(value)}" for name, value in self.settings.items())


def _spelt(value: Any) -> str:
    """The value as it is written in Python, without the defaults."""
    if isinstance(value, Format):
        return repr(value.name)
    if not is_dataclass(value):
        return repr(value)
    if name := _device_units().get(value):
        return f"that of {name}"
    given = [f for f in fields(value) if getattr(value, f.name) != f.default]
    ordered = sorted(given, key=lambda f: f.kw_only is True)
    arguments = (f"{f.name}={_spelt(getattr(value, f.name))}" for f in ordered)
    return f"{type(value).__name__}({', '.join(arguments)})"


@cache
def _device_units() -> dict[Any, str]:
    """Each block unit, with the first profile that has it."""
    rows = reversed(list(device_units()))
    return {unit: name for name, unit, _ in rows if not isinstance(unit, Chain)}


def nearby(part: Part, nodes: Sequence[ir.Node], product: Product | None) -> list[Change]:
    """Those that could matter to these nodes of the part. `product` is the part, if it is one."""
    operators = {node: op for node in nodes if (op := operator_of(node))}
    if not operators:
        return []
    products = [node for node, op in operators.items() if op.operands or op.unpack_weights]
    sums = [n for n, op in operators.items() if op.order != "none" and n not in products]
    attentions = [node for node in products if "Attention" in node.op_type]
    computing = [node for node, op in operators.items() if not op.moves]
    numerics = part.numerics_of([*products, *computing, *operators][0])
    changes = [*_roundings(numerics), *_skips(len(nodes) > 1, numerics)]
    depth = product.depth if product else _ALL_OF_K
    changes += _usual_of_products(numerics, depth) if products else ()
    changes += _of_one_product(product) if product else ()
    changes += _other_of_products(numerics, depth) if products else ()
    if attentions:
        changes += _of_attention(numerics)
    if sums or attentions:
        changes += _of_sums(numerics)
    return [*changes, *_rarer(numerics)]


def _roundings(numerics: Numerics) -> Iterator[Change]:
    sides = {"on store": ["store"], "on load": ["load"], "on load and store": ["load", "store"]}
    for mode, words in _MODES.items():
        for where, names in sides.items():
            yield Change("rounding", f"{words} {where}", {f"{n}_rounding": mode for n in names})
    for flush, zero in ("signed", "to zero"), ("positive", "and -0 to +0"):
        for where, names in sides.items():
            words = f"a flush of subnormals {zero} {where}"
            yield Change("flush", words, {f"{name}_flush": flush for name in names})
    if numerics.load.rounding != "nearest_even" or numerics.store_rounding != "nearest_even":
        nearest = dict.fromkeys(["load_rounding", "store_rounding"], "nearest_even")
        yield Change("rounding", "rounding to nearest", nearest)
    if numerics.load.flush != "none" or numerics.store_flush != "none":
        kept = dict.fromkeys(["load_flush", "store_flush"], "none")
        yield Change("flush", "a subnormal that is not flushed", kept)
    saturates = numerics.storage.saturate or numerics.saturate_results
    words = "an overflow that does not saturate" if saturates else "saturation on overflow"
    yield Change("saturation", words, {"saturate": not saturates})
    words = f"a constant that is {'not ' if numerics.saturate_constants else ''}saturated"
    yield Change("constants", words, {"saturate_constants": not numerics.saturate_constants})


def _skips(has_between: bool, numerics: Numerics) -> Iterator[Change]:
    between: list[Skip] = ["between"] if has_between else []
    if has_between:
        words = "a skipped rounding between the nodes"
        yield Change("skip", words, skips=between)
        # Declared dtypes round again, unless the nodes work in float32.
        yield Change("unit", words, {"storage": FP32, "unit": numerics.unit}, at_edges=True)
    yield Change("skip", "a skipped rounding of the result", skips=[*between, "results"])
    yield Change("skip", "a skipped rounding of the inputs", skips=[*between, "inputs"])
    in_float32 = {"storage": FP32, "unit": Chain(FP32)}
    words = "a skipped rounding of all but the inputs and the result"
    yield Change("unit", words, in_float32, at_edges=True)
    yield Change("unit", "a skipped rounding throughout", in_float32)


def _units(numerics: Numerics) -> Iterator[tuple[str, Unit]]:
    format = numerics.unit.input
    yield "a chain with a float32 accumulator", Chain(format)
    for narrow in FP16, BF16:
        words = f"an accumulator in {narrow}"
        yield words, Chain(format, accumulator=narrow)
        yield words, Chain(format, product=narrow, accumulator=narrow)
    for product in dict.fromkeys([format, FP32]):
        yield f"the rounding of each product to {product}", Chain(format, product=product)
    yield from (("another matrix unit", u) for u in _device_units() if u.input == format)
    for block in (2, 4, 8, 16, 32, 64) if format.mantissa_bits <= _WIDEST_BLOCK_INPUT else ():
        yield f"an exact sum of each {block} products", ExactSum(format, block=block)
    for other in FP32, TF32, FP16, BF16, FORMATS["e4m3"], FORMATS["e5m2"]:
        if other != format:
            yield f"the use of {other} operands", Chain(other)


def _usual_of_products(numerics: Numerics, depth: int) -> Iterator[Change]:
    if numerics.products:
        yield Change("order", "one walk through k", {"products": SEQUENTIAL})
    yield from (Change("order", "", {"split_k": parts}) for parts in _SPLITS if parts < depth)
    for length in (length for length in _LENGTHS if length < depth):
        words = f"a restart of the sum, which shows only beyond k = {length}"
        yield Change("order", words, {"promotion_interval": length})
    if numerics.bias == "epilogue":
        yield Change("bias", "adding the bias first", {"bias": "accumulator"})
    else:
        yield Change("bias", "adding the bias last", {"bias": "epilogue"})
    whole = Blocks(_ALL_OF_K, partial=numerics.storage.format)
    yield Change("order", "a rounding of the product before the bias", {"products": whole})


def _other_of_products(numerics: Numerics, depth: int) -> Iterator[Change]:
    for words, unit in _units(numerics):
        if unit != numerics.unit:
            yield Change("unit", words, {"unit": unit})
    for narrow in FP16, BF16:
        for size in (size for size in _ACCUMULATED if size < depth):
            order = Blocks(size, accumulator=narrow)
            yield Change("order", f"an accumulator in {narrow}", {"products": order})
    for count in _SPLITS[:3]:
        parts = Parts(count, tile=numerics.unit.block, partial=numerics.storage.format)
        yield Change("order", "a split of k whose parts are stored", {"products": parts})
    for tile in (tile for tile in _SPLIT_TILES if tile < depth):
        for count in (count for count in _SPLITS[:3] if (count - 1) * tile < depth):
            yield Change("order", "", {"split_k": count, "split_k_tile": tile})
    yield from (Change("order", "", {"products": order}) for order in _trees())


def _of_one_product(product: Product) -> Iterator[Change]:
    def along_k(words: str, positions: slice) -> Change:
        return Change("operands", words, operands=partial(Product.along_k, positions=positions))

    def without_bias(product: Product) -> Product:
        return replace(product, c=None if product.c is None else np.zeros_like(product.c))

    yield along_k("a sum from the last k to the first", slice(None, None, -1))
    yield Change("unit", "a wider accumulator, such as float64", in_float64=True)
    if product.c is not None:
        yield Change("operands", "a missing bias", operands=without_bias)
    depth = product.depth
    ends = {depth - 1, *_LENGTHS, *(depth - depth % length for length in _LENGTHS)}
    for end in sorted((end for end in ends if 0 < end < depth), reverse=True):
        yield along_k(f"the loss of the terms beyond k = {end}", slice(end))


def _trees() -> Iterator[Order]:
    yield from (Neighbours(), Halves())
    for count in _LANES:
        combines = [SEQUENTIAL, Halves(), Neighbours()] if count > 2 else [SEQUENTIAL]
        yield from (Lanes(count, combine=combine) for combine in combines)


def _of_sums(numerics: Numerics) -> Iterator[Change]:
    for narrow in FP16, BF16:
        order = replace(numerics.sums, accumulator=narrow)
        yield Change("sums", f"an accumulator in {narrow}", {"sums": order})
    orders = SEQUENTIAL, *_trees(), *map(Blocks, _LENGTHS)
    yield from (Change("sums", "", {"sums": order}) for order in orders if order != numerics.sums)
    for variance in {"two_pass", "one_pass", "welford"} - {numerics.variance}:
        yield Change("variance", "", {"variance": variance})


def _of_attention(numerics: Numerics) -> Iterator[Change]:
    own, format = numerics.attention, numerics.storage.format
    stored = [(format, None), (None, format), (format, format)]
    others = [replace(own, scores=s, probabilities=p or own.probabilities) for s, p in stored]
    others += [WHOLE_ROWS, Attention(), replace(own, scale="queries")]
    others += [Attention(key_tile=tile) for tile in _KEY_TILES]
    yield from (Change("attention", "", {"attention": other}) for other in others if other != own)


def _rarer(numerics: Numerics) -> Iterator[Change]:
    divide = "reciprocal" if numerics.divide == "exact" else "exact"
    yield Change("divide", "", {"divide": divide})
    if numerics.unit.input == TF32:
        for mode in "toward_zero", "nearest_away", "nearest_even":
            yield Change("tf32", "", {"tf32_rounding": mode})
    other: Literal["exact", "saturating_pairs"]
    other = "saturating_pairs" if numerics.integer_unit == "exact" else "exact"
    yield Change("integers", "", {"integer_unit": other})
    for format in (format for format in (FP16, BF16) if format != numerics.storage.format):
        yield Change("unit", f"the use of {format} throughout", {"storage": format})
