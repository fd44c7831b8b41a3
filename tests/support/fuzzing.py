"""Ways to damage a file, and what may come of that."""

import copy
from contextlib import contextmanager

import numpy as np
import onnx
import pytest
from hypothesis import strategies as st

from fakelowp.caffe2 import NetError
from fakelowp.errors import NodeError

from support.models import normal, parse

MODEL = parse(
    "(float[n, 3] x) => (y) { h = Gemm<alpha = 2.0>(x, w) s = Softmax<axis = 1>(h) y = Atan(s) }",
    w=normal(3, 2),
)
FEEDS = {"x": normal(2, 3)}

INTEGERS = st.integers(-3, 70) | st.sampled_from([-(2**63), -(2**31), 2**31, 2**62, 2**63 - 1])
WORDS = st.sampled_from(["fp16", "E4M3", "fp32", "chain", "aligned", "lanes", "nnpi", "ue8m0", ""])
JSON = st.recursive(
    st.none() | st.booleans() | INTEGERS | st.floats() | WORDS | st.text(max_size=4),
    lambda inner: st.lists(inner, max_size=3) | st.dictionaries(WORDS, inner, max_size=2),
    max_leaves=4,
)

ignoring_expected_warnings = pytest.mark.filterwarnings(
    "ignore::fakelowp.HostFallbackWarning",
    "ignore::fakelowp.errors.UnmatchedRuleWarning",
    "ignore::fakelowp.errors.DequantizedRecipeWarning",
)


@contextmanager
def may_refuse(*errors):
    """Accepts only `errors`, and not one that merely reports a bug in an operator."""
    try:
        yield
    except errors as error:
        cause = error
        while isinstance(cause, NodeError | NetError):
            cause = cause.__cause__
        if isinstance(cause, LookupError) and not isinstance(cause, np.exceptions.AxisError):
            raise


def damaged(data, content):
    content = bytearray(content)
    for _ in range(data.draw(st.integers(1, 3))):
        start, length = data.draw(st.integers(0, len(content))), data.draw(st.integers(0, 2))
        content[start : start + length] = data.draw(
            st.binary(min_size=length, max_size=length) | st.binary(max_size=3)
        )
    return bytes(content)


def joined(pieces):
    """Texts of a small language's words, in any order."""
    return st.lists(st.sampled_from(pieces) | st.text(max_size=1), max_size=6).map("".join)


def _places(tree):
    """Each container in nested lists and dictionaries, with each of its keys."""
    for key, value in tree.items() if isinstance(tree, dict) else enumerate(tree[:4]):
        yield tree, key
        if isinstance(value, dict | list):
            yield from _places(value)


def with_one_value_changed(data, tree, values=JSON, keys=()):
    """A copy in which a value is gone, or is another, perhaps under one of `keys`. What comes from
    elsewhere in the tree gets furthest."""
    tree, pick = copy.deepcopy(tree), data.draw(st.randoms(use_true_random=True)).choice
    places = list(_places(tree))
    (container, key), change = pick(places), pick(["remove", "replace", "replace", "move", "move"])
    if change == "remove":
        del container[key]
        return tree
    if keys and isinstance(container, dict) and pick([True, False]):
        key = pick(keys)
    source, its_key = pick(places)
    container[key] = data.draw(values) if change == "replace" else copy.deepcopy(source[its_key])
    return tree


def _fields(message):
    for field, value in message.ListFields():
        yield message, field
        if field.message_type:
            for inner in value if field.is_repeated else [value]:
                yield from _fields(inner)


def with_one_field_changed(data, model, words=()):
    """A copy that protobuf still parses, which few with damaged bytes are."""
    model, pick = copy.deepcopy(model), data.draw(st.randoms(use_true_random=True)).choice
    places = list(_fields(model))
    message, field = pick(places)
    old = getattr(message, field.name)
    others = [getattr(m, f.name) for m, f in places if f.type == field.type and not f.is_repeated]
    if pick(range(4)) == 0 or (field.message_type and not field.is_repeated):
        message.ClearField(field.name)
        return model
    if field.message_type:
        old.append(pick(old)) if pick([True, False]) else old.remove(pick(old))
        return model
    if field.type == field.TYPE_STRING:
        new = pick([*others, *words, ""])
    elif field.type == field.TYPE_BYTES:
        new = damaged(data, pick(old) if field.is_repeated else old)
    elif field.enum_type:
        new = pick(field.enum_type.values).number
    elif field.type == field.TYPE_INT64:
        new = data.draw(INTEGERS)
    else:
        new = pick(range(-1, max(onnx.TensorProto.DataType.values()) + 2))
    if field.is_repeated:
        start = pick(range(len(old) + 1))
        old[start : start + 1] = pick([[], [new], [new], [new]])
    else:
        setattr(message, field.name, new)
    return model
