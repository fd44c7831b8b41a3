"""Finds a device's product, through whichever of its operators has one."""

from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from fakelowp._types import Array
from fakelowp.arithmetic.conversions import Conversion
from fakelowp.arithmetic.formats import FORMATS, Format
from fakelowp.arithmetic.orders import SEQUENTIAL
from fakelowp.arithmetic.per_node.rules import Rule
from fakelowp.arithmetic.per_node.selectors import Select
from fakelowp.arithmetic.profiles import Profile
from fakelowp.debug.probe.device.cases import PRODUCTS
from fakelowp.debug.probe.identification import USUAL_SIDE, Identification, identify
from fakelowp.debug.probe.inputs import ProbeGenerator
from fakelowp.debug.probe.observations import Observer
from fakelowp.debug.probe.search import Leniency, Search
from fakelowp.debug.probe.targets import Device
from fakelowp.kernels import native

PRODUCT_OPERATORS = "MatMul", "Gemm", "Conv", "ConvTranspose", "Einsum"
_ORDER_FIELDS = "unit", "products", "promotion_interval", "bias"
_CONVERSION_FIELDS = "store_rounding", "store_flush", "load_flush", "saturate"
# Nearly right is worth more than a plain chain here, as the verdict comes from other checks.
_LENIENCY = Leniency(lambda candidate: True, ["values", "in_range"])


def identify_product(
    device: Device,
    op_type: str,
    known: Profile,
    rng: np.random.Generator,
    constants: Sequence[int] = (),
) -> Identification:
    """Probes the operator as a product. Of loads and stores that fit, it prefers `known`'s."""
    takes_c = op_type == "Gemm"

    def product(a: Array, b: Array, c: Array) -> Array:
        operands = (a, b, c) if takes_c else (a, b)
        return device.run(PRODUCTS[op_type](*operands, constants=constants)).reshape(c.shape)

    observer = Observer(product, takes_c, USUAL_SIDE, USUAL_SIDE)

    def with_operands(format: Format) -> Identification:
        generate = ProbeGenerator(rng, format, known.storage)
        search = Search(
            observer, generate, epilogue=True, any_shape=True, leniency=_LENIENCY, expected=known
        )
        return identify(search)

    found = with_operands(known.storage)
    if found.profile or (narrower := _operand_format(observer, known.storage, rng)) is None:
        return found
    return again if (again := with_operands(narrower)).profile else found


def _operand_format(observer: Observer, storage: Format, rng: np.random.Generator) -> Format | None:
    """The widest format whose values a product with 1 leaves alone, unless that is storage."""
    m, _, n = observer.shape(1)
    narrower = [x for x in FORMATS.values() if x.mantissa_bits < storage.mantissa_bits]
    for format in storage, *sorted(narrower, key=lambda x: -x.mantissa_bits):
        exponents = rng.integers(format.min_exponent, format.max_exponent, (m, 1))
        a = native.round(np.ldexp(rng.uniform(1, 2, (m, 1)), exponents), Conversion(format))
        a = native.round(a, Conversion(storage, saturate=True))
        ones, zeros = np.ones((1, n), np.float32), np.zeros((m, n), np.float32)
        if (observer.call(a, ones, zeros) == a).all():
            return None if format == storage else format
    return None


def with_product(profile: Profile, product: Profile, knows_conversions: bool) -> Profile:
    """Where a product loads or stores otherwise than the other operators, that becomes a rule."""
    profile = replace(profile, **{name: getattr(product, name) for name in _ORDER_FIELDS})
    own = {
        x: getattr(product, x)
        for x in _CONVERSION_FIELDS
        if getattr(product, x) != getattr(profile, x)
    }
    if own and knows_conversions:
        return profile.with_rules(*product.rules, Rule(Select(op=PRODUCT_OPERATORS), **own))
    return replace(profile, **own).with_rules(*product.rules)


def with_product_of_weights(profile: Profile, product: Profile) -> Profile:
    """A library that packs constant weights may cut k elsewhere for them."""
    whole = Rule(Select(weight=True), products=product.resolve().products or SEQUENTIAL)
    by_size = (replace(x, where=replace(x.where, weight=True)) for x in product.rules)
    return profile.with_rules(whole, *by_size)
