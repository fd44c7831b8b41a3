"""Reading the fields of quantised blocks. Every array has a row for each block."""

from collections.abc import Callable, Sequence
from typing import NamedTuple, TypeAlias

import numpy as np

from fakelowp._types import Array

Decoder: TypeAlias = Callable[..., Array]


class BlockFormat(NamedTuple):
    """`decode` takes the bytes of each field, and gives the elements as float32."""

    elements: int
    field_bytes: Sequence[int]
    decode: Decoder


BLOCK_FORMATS: dict[str, BlockFormat] = {}


def gguf(name: str, elements: int, field_bytes: Sequence[int]) -> Callable[[Decoder], Decoder]:
    def register(decode: Decoder) -> Decoder:
        BLOCK_FORMATS[f"gguf:{name}"] = BlockFormat(elements, field_bytes, decode)
        return decode

    return register


def words(field: Array, dtype: str) -> Array:
    return np.ascontiguousarray(field).view(f"<{dtype}")


def half(field: Array) -> Array:
    return words(field, "f2").astype(np.float32)


def codes(field: Array, bits: int, run: int = 1, count: int | None = None) -> Array:
    """Each `run` of words gives the lowest `bits` of them all, then the next `bits`, and so on."""
    shifts = bits * np.arange(count or 8 * field.itemsize // bits, dtype=field.dtype)
    planes = field.reshape(len(field), -1, 1, run) >> shifts[:, None] & (1 << bits) - 1
    return np.asarray(planes, np.int16).reshape(len(field), -1)


def times(scales: Array, values: Array) -> Array:
    """The scaled values, in float32. Each scale serves an equal share of the values."""
    shares = values.reshape(*scales.shape, -1).astype(np.float32)
    return np.reshape(scales[..., None].astype(np.float32) * shares, values.shape)
