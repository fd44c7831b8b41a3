"""The brief plan: each kind of fault once, for the operators that few devices have.

A sweep's time goes into loading and compiling its cases, so with some hundreds of operators it is
their number that counts. plan.py says what each theme is for.
"""

from collections.abc import Iterator
from dataclasses import replace

from fakelowp.arithmetic.profiles import Profile
from fakelowp.testing.generate.drawing.theme import Theme
from fakelowp.testing.generate.plan import BOUNDARIES, Traits, in_turns, traits_of
from fakelowp.testing.generate.samples import EVERY_VALUE, Kind, landmarks

# What accelerators commonly implement. These get the full plan in any sweep of a device.
COMMON_OPERATORS = frozenset(
    """
    MatMul Gemm Conv ConvTranspose Einsum Attention Softmax LogSoftmax
    LayerNormalization RMSNormalization GroupNormalization InstanceNormalization BatchNormalization
    ReduceSum ReduceMean ReduceL2 ReduceMax ReduceMin ArgMax CumSum
    AveragePool MaxPool GlobalAveragePool Resize
    Add Sub Mul Div Pow Max Min Sum Clip Where Neg Sqrt Reciprocal Exp Log Erf
    Relu LeakyRelu Sigmoid Tanh Gelu
    Cast QuantizeLinear DequantizeLinear Gather Pad Concat Transpose
    """.split()  # noqa: SIM905
)
_TAIL = 129
_RESTARTED = 200, 1500
_FEW_TENSORS = 3


def brief_themes_of(op_type: str, profile: Profile, mild: bool = False) -> list[Theme]:
    groups = _reruns, _special_values, _attributes, _orders, _extents
    return in_turns(groups, traits_of(op_type, profile), mild)


def _reruns(traits: Traits) -> Iterator[Theme]:
    yield Theme(("normal",), reruns=True, constants="none", plain=True)
    yield Theme()
    if traits.tensors > 1:
        yield Theme(("normal",), reruns=True, constants="rest")


def _attributes(traits: Traits) -> Iterator[Theme]:
    count = len(traits.operator.keywords)
    yield from [Theme(("normal",))] * (2 + count if count else 0)
    yield from [Theme(("integers",)), Theme(("small",))] if count else []
    yield from [Theme(("normal",), integers=True)] * 2 * traits.takes_integers


def _orders(traits: Traits) -> Iterator[Theme]:
    if traits.tensors and traits.sums:
        yield from [Theme(("cancelling",)), Theme(("spikes",)), Theme(("offset",))]
        for length in _RESTARTED if traits.has_length else ():
            yield Theme(("cancelling",), length=length, plain=True)
        if not traits.operator.operands:
            yield Theme(("normal",), focus=(0, "absorbed"), length=_RESTARTED[0], plain=True)
    elif traits.tensors > 2:  # Even so short a sum has an order.
        yield Theme(("spikes",))


def _extents(traits: Traits) -> Iterator[Theme]:
    kind: Kind = "cancelling" if traits.operator.operands else "outlier_last"
    for boundary in BOUNDARIES if traits.has_length else ():
        yield Theme((kind,), length=boundary + 1, plain=traits.sums)
    for position in range(traits.sizes):
        yield Theme(("normal",), size=(position, _TAIL))


def _special_values(traits: Traits) -> Iterator[Theme]:
    is_element_wise = traits.takes_any_shape and not traits.sums
    for format in traits.formats if traits.tensors else ():
        yield Theme(("landmarks",), format=format, length=len(landmarks(format)) ** 2, plain=True)
        # Where values do not mix, the landmarks have shown these.
        kinds: tuple[Kind, ...] = "subnormals", "negative_zeros", "large"
        for kind in ("ties",) if is_element_wise else ("ties", *kinds):
            yield Theme((kind,), format=format, plain=True)
        for position in range(min(traits.tensors, _FEW_TENSORS)):
            for kind in () if is_element_wise else ("nans", "infinities"):
                yield Theme(("normal",), focus=(position, kind), format=format, plain=True)
        if traits.tensors > 1:
            weights = Theme(("small",), constants="rest", format=format, plain=True)
            yield replace(weights, focus=(1, "beyond"))
            yield replace(weights, kinds=("large",), focus=(1, "subnormals"))
    if traits.tensors and is_element_wise and not traits.operator.moves:
        yield Theme(("every_value",), length=EVERY_VALUE, plain=True)
