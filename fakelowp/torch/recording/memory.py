"""Which value of the graph a tensor holds.

Tensors share memory and are written in place; a graph's values are not. So values are kept by
storage, as a list of *pieces*: each a window, and the value that was last written through it.
Reading a tensor takes a view of the newest piece that covers it. If there is none, the pieces are
first scattered into one.

A storage without pieces is constant: a weight, a buffer, or what was computed exactly from those.
Its initializers lie in the tensor's own memory, until something is about to overwrite that.
"""

from collections.abc import Sequence
from dataclasses import dataclass, field
from functools import partial
from typing import NamedTuple
from weakref import WeakKeyDictionary

import numpy as np
import onnx_ir as ir
import torch
from torch import Tensor, UntypedStorage
from torch.utils.weak import WeakIdKeyDictionary

from fakelowp._types import Array
from fakelowp.graph.builders import Spec
from fakelowp.graph.io.recorded import HostCall
from fakelowp.torch.recording.views import Window, in_memory_order, reshaped, view_of
from fakelowp.torch.recording.writer import GraphWriter
from fakelowp.torch.tensors import as_array


class _Piece(NamedTuple):
    window: Window
    value: ir.Value


@dataclass
class _Storage:
    name: str = ""
    is_ours: bool = False  # The run has made it, so the user cannot miss its contents.
    pieces: list[_Piece] = field(default_factory=list)
    views: dict[Window, ir.Value] = field(default_factory=dict)


def is_opaque(x: Tensor) -> bool:
    """Whether no array can stand for it, so that it passes between host nodes as it is."""
    return x.layout != torch.strided or x.is_quantized or x.is_nested


class Memory:
    def __init__(self, writer: GraphWriter) -> None:
        self._writer = writer
        self._storages: WeakKeyDictionary[UntypedStorage, _Storage] = WeakKeyDictionary()
        self._opaque = WeakIdKeyDictionary()
        self._overwritten: dict[UntypedStorage, Tensor] = {}

    def _storage(self, x: Tensor) -> _Storage:
        return self._storages.setdefault(x.untyped_storage(), _Storage())

    def name(self, x: Tensor, name: str) -> None:
        """Gives the tensor's storage a name, which its initializers will have."""
        if not is_opaque(x):
            storage = self._storage(x)
            storage.name = storage.name or name

    def adopt(self, x: Tensor, name: str) -> None:
        """Takes note of an operator's result."""
        if not is_opaque(x):
            self._storages.setdefault(x.untyped_storage(), _Storage(name, is_ours=True))

    def is_constant(self, x: Tensor) -> bool:
        if is_opaque(x):
            return x not in self._opaque
        return not x.numel() or not self._storage(x).pieces

    def read(self, x: Tensor) -> ir.Value:
        """An opaque tensor must not be constant."""
        if is_opaque(x):
            found: ir.Value = self._opaque[x]
            return found
        storage, window = self._storage(x), Window.of(x)
        if not x.numel():
            return self._writer.constant(np.empty(window.shape, window.dtype))
        if window not in storage.views:
            if storage.pieces:
                storage.views[window] = self._view(storage, window)
            else:
                storage.views[window] = self._writer.constant(
                    window.within(_bytes(x)), storage.name
                )
        value = storage.views[window]
        for is_lazy, function in (x.is_conj(), np.conj), (x.is_neg(), np.negative):
            if is_lazy:
                call = HostCall(partial(_applied, function), "the tensor is complex")
                spec = Spec(window.dtype, window.shape)
                (value,) = self._writer.host(function.__name__, call, [value], [spec])
        return value

    def _view(self, storage: _Storage, window: Window) -> ir.Value:
        wanted, pieces = window.bytes, list[_Piece]()
        for piece in reversed(storage.pieces):
            if piece.window.bytes.start < wanted.stop and wanted.start < piece.window.bytes.stop:
                pieces.insert(0, piece)
                if piece.window.covers(window):
                    break
        if not pieces:  # It lies beside an input, or the storage has grown.
            return self._writer.constant(np.zeros(window.shape, window.dtype))
        if window.dtype.kind == "c" or any(piece.window.dtype != window.dtype for piece in pieces):
            windows, values = zip(*pieces, strict=True)
            call = HostCall(partial(_reread, windows, window), "it is complex, or has a new dtype")
            return self._writer.host("view", call, values, [Spec(window.dtype, window.shape)])[0]
        if len(pieces) > 1 or not pieces[0].window.covers(window):
            # Later writes beside `window` may lie within the span of these pieces.
            is_uniform = all(piece.window.dtype == window.dtype for piece in storage.pieces)
            pieces = [self._joined(storage.pieces if is_uniform else pieces, window)]
            storage.pieces = pieces if is_uniform else storage.pieces
        return view_of(self._writer, *pieces[0], window)

    def _joined(self, pieces: Sequence[_Piece], wanted: Window) -> _Piece:
        writer, windows = self._writer, [wanted, *(piece.window for piece in pieces)]
        start = min(window.offset for window in windows)
        length = max(window.offset + window.span for window in windows) - start
        whole = Window(wanted.dtype, start, (length,), (int(length > 1),))
        if pieces[0].window.covers(whole):
            flat = reshaped(writer, in_memory_order(writer, *pieces[0]), [length])
            pieces = pieces[1:]
        else:
            flat = writer.constant(np.zeros(length, wanted.dtype))
        for window, value in pieces:
            positions = window.positions(start).ravel()
            updates = reshaped(writer, value, positions.shape)
            flat = writer.move("ScatterElements", flat, positions, updates, shape=[length])
        return _Piece(whole, flat)

    def before_writing(self, x: Tensor) -> None:
        """Copies what the graph or the user will still need of the storage's contents."""
        if is_opaque(x):
            return
        storage, key = self._storage(x), x.untyped_storage()
        if not storage.is_ours and key not in self._overwritten:
            self._overwritten[key] = _byte_tensor(key).clone()
        if not storage.pieces and storage.views:
            contents = _bytes(x).copy()
            for window, value in storage.views.items():
                value.const_value = ir.Tensor(window.within(contents), name=value.name)
            storage.views.clear()

    def write(self, x: Tensor, value: ir.Value, is_new: bool = False) -> None:
        """A tensor that `is_new` has nothing else in its storage."""
        if is_opaque(x):
            self._opaque[x] = value
        if is_opaque(x) or not x.numel():
            return
        storage, window = self._storage(x), Window.of(x)
        length = x.untyped_storage().nbytes() // x.itemsize
        whole = Window(window.dtype, 0, (length,), (int(length > 1),))
        if not (storage.pieces or is_new or window.covers(whole)):
            rest = whole.within(_bytes(x)).copy()
            rest[window.positions(0)] = 0  # PyTorch's own results are no constants of the model.
            storage.pieces = [_Piece(whole, self._writer.constant(rest, storage.name))]
        kept = [p for p in storage.pieces if p.window != window and not window.covers(p.window)]
        storage.pieces, storage.views = [*kept, _Piece(window, value)], {window: value}

    def restore(self) -> None:
        """Undoes every write into memory that was there before the run."""
        for key, contents in self._overwritten.items():
            self.before_writing(now := _byte_tensor(key))
            now[: len(contents)] = contents
            self._storages[key] = _Storage(self._storages[key].name)
        self._overwritten.clear()


def _byte_tensor(storage: UntypedStorage) -> Tensor:
    return torch.empty(0, dtype=torch.uint8, device="cpu").set_(storage)


def _bytes(x: Tensor) -> Array:
    return as_array(_byte_tensor(x.untyped_storage()))


def _applied(function: np.ufunc, x: Array) -> list[Array]:
    return [np.asarray(function(x))]


def _reread(windows: Sequence[Window], wanted: Window, *values: Array) -> list[Array]:
    memory = np.zeros(max(window.bytes.stop for window in (*windows, wanted)), np.uint8)
    for window, x in zip(windows, values, strict=True):
        window.within(memory)[...] = x
    return [wanted.within(memory)]
