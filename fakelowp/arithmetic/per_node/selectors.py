"""The one language that selects nodes, on every route."""

import re
import sys
from collections.abc import Iterable, Sequence
from dataclasses import KW_ONLY, dataclass
from functools import cached_property
from typing import Any, Literal, NamedTuple, TypeAlias, get_args

from fakelowp.arithmetic.fields import check_choice, one_of, settle
from fakelowp.arithmetic.formats import Format, get_format

Phase = Literal["forward", "backward", "grad_input", "grad_weight", "optimizer"]
# A selector of the whole takes its parts too. Whatever is in no backward pass is "forward".
PART_OF: dict[str | None, Phase] = {
    "grad_input": "backward",
    "grad_weight": "backward",
    "optimizer": "forward",
}
Patterns: TypeAlias = str | Sequence[str]

_PATTERN_FIELDS = "any", "op", "name", "module", "own"
_CONDITION = re.compile(
    r"(?:^|,)\s*(any|op|name|module|own|phase|layout|weight|dtype|length|rows|columns)\s*="
)
_RANGE = re.compile(r"(\d*)\.\.(\d*)|(\d+)")
ROOT_MODULE = "."  # What `own` calls the outermost module, whose path is empty.
ANY_INDEX = "#"
ALIGNMENT = 8  # The most elements that a kernel loads at once.
MATRIX_PRODUCTS = "MatMul", "Gemm"
# Where a product has its weight, unless the graph says otherwise. Filters are the left operand.
WEIGHT_SIDES: dict[str, Literal[0, 1]] = {"Conv": 0, "ConvTranspose": 0, "Gemm": 1, "MatMul": 1}
# onnxruntime's operators, which are also selected as the ONNX operator at their heart.
STANDS_FOR = {
    **dict.fromkeys(["MultiHeadAttention", "GroupQueryAttention", "QAttention"], "Attention"),
    **dict.fromkeys(["SkipLayerNormalization", "EmbedLayerNormalization"], "LayerNormalization"),
    "SimplifiedLayerNormalization": "RMSNormalization",
    "SkipSimplifiedLayerNormalization": "RMSNormalization",
    "BiasGelu": "Gelu",
    "FastGelu": "Gelu",
    "QuickGelu": "Swish",
    "FusedConv": "Conv",
    "FusedGemm": "Gemm",
    "FusedMatMul": "MatMul",
}
LAYOUTS = "nn", "nt", "tn", "tt"


class Sizes(NamedTuple):
    """A sum of `length` terms for each of `rows` by `columns` outputs."""

    length: int
    rows: int
    columns: int


class AtenCall(NamedTuple):
    """How an ATen operator was called, where its nodes cannot show that.

    Attributes:
        arguments: In its schema's order, a tensor's dtype by name, a number's value, or None.
            A number that is an input of the graph is "number".
        result: The format of its first result, if that is a float.
        offset: Where its first tensor starts in its storage, modulo `ALIGNMENT`.
        shape: If its first tensor has dynamic axes, the shape for which its strides are given.
    """

    arguments: tuple[str | float | None, ...] = ()
    result: Format | None = None
    offset: int = 0
    shape: tuple[int, ...] = ()

    def argument(self, position: int) -> str | float | None:
        return self.arguments[position] if position < len(self.arguments) else None


class NodeLabels(NamedTuple):
    """What a selector sees of a node. `aten` is the PyTorch operator that it came from, such as
    "aten.pow.Tensor_Scalar", and `module` a path of `named_modules()`. `strides` are those of
    that operator's tensors, if they are known. A product's `layout` has a letter for each operand,
    which is "t" if that is stored transposed, and else "n". `weight` says which of the two
    is a weight, if any; in the product for a gradient, which is not the incoming gradient.
    `alias` is another name that selects it. A random node of an unrolled loop has `earlier_draws`,
    those of the iterations before it. `domain` is that of its operator. `within` has the
    operator and the name of each If or Loop around it, which select it too."""

    op_type: str = ""
    name: str = ""
    module: str = ""
    aten: str = ""
    phase: Phase = "forward"
    layout: str = ""
    strides: tuple[tuple[int, ...], ...] = ()
    call: AtenCall = AtenCall()
    weight: Literal[0, 1] | None = None
    alias: str = ""
    earlier_draws: int = 0
    domain: str = ""
    within: tuple[tuple[str, str], ...] = ()

    @property
    def operators(self) -> list[str]:
        """Its operator's names. PyTorch's users know `_softmax` and `native_layer_norm` without
        their prefixes."""
        if not self.aten:
            in_full = [f"{self.domain}.{self.op_type}"] if self.domain else []
            return list(dict.fromkeys([self.op_type, *in_full, standard_type(self.op_type)]))
        short = self.aten.partition(".")[2].partition(".")[0]
        familiar = short.lstrip("_").removeprefix("native_")
        return [self.op_type, *_with_parents(self.aten), short, familiar]

    def first_strides(self, shape: Sequence[int]) -> tuple[int, ...] | None:
        """Those of the operator's first tensor, which has this shape, if they are known."""
        if not self.strides or len(given := self.strides[0]) != len(shape):
            return None
        if len(self.call.shape) != len(shape):
            return given
        # At other sizes its axes keep their order, and each gap stays the same multiple.
        strides, old_span, new_span = [0] * len(shape), 1, 1
        for step, old, axis in sorted(zip(given, self.call.shape, range(len(shape)), strict=True)):
            if step:
                strides[axis] = step * new_span // old_span
                old_span, new_span = step * max(old, 1), strides[axis] * shape[axis]
        return tuple(strides)

    @property
    def modules(self) -> list[str]:
        return _with_parents(self.module) if self.module else []


def standard_type(op_type: str) -> str:
    return STANDS_FOR.get(op_type, op_type)


def layout_of(a_is_transposed: object, b_is_transposed: object) -> str:
    return "".join("t" if is_so else "n" for is_so in (a_is_transposed, b_is_transposed))


def _with_parents(path: str) -> list[str]:
    parts = path.split(".")
    return [".".join(parts[:length]) for length in range(1, len(parts) + 1)]


def without_indices(path: str) -> str:
    """The pattern for this module in every layer: "layers.#.mlp" for "layers.3.mlp"."""
    parts = path.split(".")
    return ".".join(ANY_INDEX if part.isascii() and part.isdigit() else part for part in parts)


def _expression(pattern: str) -> str:
    parts = (
        "[0-9]+" if part == ANY_INDEX else ".*".join(map(re.escape, part.split("*")))
        for part in pattern.split(".")
    )
    return r"\.".join(parts)


class _Matcher:
    """`tune` gives thousands of plain names, so those are looked up and not tried in turn."""

    def __init__(self, patterns: tuple[str, ...]) -> None:
        self._plain = frozenset(patterns)
        globs = [_expression(p) for p in patterns if "*" in p or ANY_INDEX in p]
        self._glob = re.compile("|".join(globs), re.DOTALL) if globs else None

    def matches(self, labels: list[str]) -> bool:
        if not self._plain.isdisjoint(labels):
            return True
        return self._glob is not None and any(map(self._glob.fullmatch, labels))


@dataclass(frozen=True)
class Select:
    """The nodes that meet every condition given. Each is a pattern, or a list of patterns of which
    one must match; `*` stands for any run of characters, and `#` for a number that is a whole part
    of a path, as in "layers.#.mlp".

    Args:
        any: An operator, a node's name or a module, whichever matches.
        op: An ONNX operator type ("MatMul") or an ATen operator ("mm", "aten.mm").
        name: The name of an ONNX node.
        module: A path of `named_modules()`. It includes the module's children.
        own: Such a path, for the module's own operators without its children's: a residual sum,
            say. The outermost module is ".".
        phase: "forward" or "backward". "grad_input" and "grad_weight" are the two products in the
            backward pass of a linear layer, and "optimizer" is an optimizer's step.
        layout: Of a product: "nn", "nt", "tn" or "tt", with "t" for an operand stored transposed.
        weight: Whether it is a product that has a weight.
        dtype: The format of the node's first float input, such as "bf16".
        length: The number of terms in a sum, which is k in a product: a number, or a range that
            includes its ends, such as "1..2048" or "4096..".
        rows: The number of sums that a reduction makes, or m in a product; also a range.
        columns: n in a product; also a range.

    The last four are known only as a node runs, so only a rule can have them.

    Wherever a Select is taken, text will do: "*.mlp" is `Select("*.mlp")`, and
    "op=MatMul,module=*.mlp" is `Select(op="MatMul", module="*.mlp")`.

    Examples:
        >>> kept = fl.Session(square, keep_fp32=[fl.Select(op=["Mul", "Div"])])
        >>> kept.run(None, {"x": np.float32([3, 300])})[0].tolist()
        [9.0, 90000.0]
    """

    any: Patterns = ()
    _: KW_ONLY
    op: Patterns = ()
    name: Patterns = ()
    module: Patterns = ()
    own: Patterns = ()
    phase: Phase | None = None
    layout: Patterns = ()
    weight: bool | None = None
    dtype: Patterns = ()
    length: int | str | None = None
    rows: int | str | None = None
    columns: int | str | None = None

    def __post_init__(self) -> None:
        for field in *_PATTERN_FIELDS, "layout", "dtype":
            given = getattr(self, field)
            patterns = tuple(given) if isinstance(given, list | tuple) else (given,)
            if not all(isinstance(pattern, str) for pattern in patterns):
                raise TypeError(f"{field} must be a pattern or a list of patterns, not {given!r}")
            if isinstance(given, list) and not given:
                raise ValueError(f"{field} is an empty list; leave it out to select every node")
            settle(self, field, patterns)
        if self.phase is not None:
            check_choice(self, "phase", get_args(Phase))
        if self.weight is not None:
            truth = one_of("weight", str(self.weight), ["true", "false"])
            settle(self, "weight", truth == "true")
        settle(self, "layout", tuple(one_of("layout", x, LAYOUTS) for x in self.layout))
        try:
            settle(self, "dtype", tuple(get_format(name).name for name in self.dtype))
        except ValueError as error:
            raise ValueError(f"dtype: {error}") from None
        for field in self._size_fields:
            settle(self, field, str(getattr(self, field)))
            if not _range(field, getattr(self, field)):
                raise ValueError(f"{field} is an empty range, {getattr(self, field)}")

    @property
    def _size_fields(self) -> list[str]:
        return [field for field in Sizes._fields if getattr(self, field) is not None]

    @property
    def has_sizes(self) -> bool:
        return bool(self._size_fields)

    @property
    def on_operands(self) -> "Select":
        """Its conditions that wait until the node runs."""
        return Select(dtype=self.dtype, length=self.length, rows=self.rows, columns=self.columns)

    @property
    def waits(self) -> bool:
        return bool(self.dtype) or self.has_sizes

    def matches_operands(self, format: Format | None, sizes: Sizes | None) -> bool:
        if self.dtype and (format is None or format.name not in self.dtype):
            return False
        return all(
            sizes is not None and getattr(sizes, field) in _range(field, getattr(self, field))
            for field in self._size_fields
        )

    @cached_property
    def _matchers(self) -> dict[str, _Matcher]:
        return {f: _Matcher(getattr(self, f)) for f in _PATTERN_FIELDS if getattr(self, f)}

    def matches(self, node: NodeLabels) -> bool:
        """Whether it selects the node, whatever its operands may be."""
        if self.phase not in (None, node.phase, PART_OF.get(node.phase)):
            return False
        if self.layout and node.layout not in self.layout:
            return False
        if self.weight not in (None, node.weight is not None):
            return False
        # The root module's path is "", and every node lies within it.
        names = [node.name, node.alias] if node.alias else [node.name]
        names += [name for _, name in node.within]
        operators = [*node.operators, *(op_type for op_type, _ in node.within)]
        labels = {"op": operators, "name": names, "module": ["", *node.modules]}
        labels["own"] = [node.module or ROOT_MODULE]
        labels["any"] = [*operators, *names, *node.modules]
        return all(matcher.matches(labels[field]) for field, matcher in self._matchers.items())

    def __getstate__(self) -> dict[str, Any]:
        return {key: value for key, value in vars(self).items() if key != "_matchers"}

    @property
    def may_name_modules(self) -> bool:
        return bool(self.any or self.module or self.own)

    def __str__(self) -> str:
        conditions = [f"{f}={p}" for f in _PATTERN_FIELDS for p in getattr(self, f)]
        if self.phase:
            conditions.append(f"phase={self.phase}")
        if self.weight is not None:
            conditions.append(f"weight={str(self.weight).lower()}")
        conditions += [f"{f}={name}" for f in ("layout", "dtype") for name in getattr(self, f)]
        conditions += [f"{field}={getattr(self, field)}" for field in self._size_fields]
        if len(conditions) == 1 and self.any:
            return conditions[0].removeprefix("any=")
        return ",".join(conditions) or "*"


def _range(field: str, text: str) -> range:
    if not (found := _RANGE.fullmatch(text)):
        raise ValueError(f"{field} must be a number or a range such as '1..2048', not {text!r}")
    low, high, only = found.groups()
    return range(int(only or low or 0), int(only or high or sys.maxsize) + 1)


SelectLike: TypeAlias = Select | str
Selectors: TypeAlias = SelectLike | Iterable[SelectLike]


def get_select(selector: SelectLike) -> Select:
    if isinstance(selector, Select):
        return selector
    if not isinstance(selector, str):
        raise TypeError(f"a selector is text or an fl.Select, not {selector!r}")
    if not _CONDITION.match(selector):
        return Select(selector)
    _, *parts = _CONDITION.split(selector)
    conditions: dict[str, Any] = {}
    for field, value in zip(parts[::2], parts[1::2], strict=True):
        conditions.setdefault(field, []).append(value.strip())
    for field in conditions.keys() & {"phase", "weight", *Sizes._fields}:
        if len(conditions[field]) > 1:
            two = "two phases" if field == "phase" else f"{field} twice"
            raise ValueError(f"{selector!r} names {two}; leave {field} out to select both")
        conditions[field] = conditions[field][0]
    return Select(**conditions)


def get_selects(selectors: Selectors) -> list[Select]:
    """The Selects for an argument that takes one selector or several."""
    several = [selectors] if isinstance(selectors, str | Select) else selectors
    selects = [get_select(selector) for selector in several]
    for select in selects:
        if select.waits:
            raise ValueError(f"{str(select)!r}: only a profile's rule can select by dtype or size")
    return selects
