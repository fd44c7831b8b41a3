"""Cases for Fourier transforms, windows and the mel filter bank."""

import numpy as np
from onnx import TensorProto

from fakelowp.testing.generate.drawing.case import Case
from fakelowp.testing.generate.drawing.drawer import CaseDrawer, recipe

# At 4,097 points onnxruntime's own transform is 0.1% from the exact one, beyond its tolerance.
_LONGEST_PORTABLE = 1025


def _points(draw: CaseDrawer, length: int) -> int:
    return min(length, _LONGEST_PORTABLE) if draw.theme.portable else length


def _signal(draw: CaseDrawer, length: int, parts: int) -> np.ndarray:
    """[batch, length, parts]"""
    return draw.floats((draw.size(3), parts, length)).transpose(0, 2, 1).copy()


def _output_type(draw: CaseDrawer) -> int:
    return TensorProto.DOUBLE if draw.rare() else TensorProto.FLOAT


@recipe("DFT")
def dft(draw: CaseDrawer) -> Case:
    options = draw.attributes()
    parts = 1 + options["inverse"] if options["onesided"] else draw.choice(1, 2)
    x = _signal(draw, max(_points(draw, draw.length()), 2), parts)
    length = draw.choice(None, None, np.array(x.shape[1] + draw.integer(-1, 3)))
    if draw.theme.portable and options["inverse"] and options["onesided"] and length is not None:
        length = np.array(2 * x.shape[1] - 1)  # onnxruntime keeps surplus bins, unlike NumPy.
    axis = draw.choice(None, 1, 0, -2)
    x = x.swapaxes(0, 1).copy() if axis == 0 else x
    if draw.flag():
        return draw.node(x, length, axis=axis, opset=17, **options)
    return draw.node(x, length, None if axis is None else np.array(axis), **options)


@recipe("STFT")
def stft(draw: CaseDrawer) -> Case:
    length, step, onesided = _points(draw, draw.length(20)), draw.integer(1, 4), draw.choice(1, 0)
    x = _signal(draw, length + draw.integer(0, 6), 1 if onesided else draw.choice(1, 2))
    window = draw.choice(draw.floats((length,)), None)
    given = np.array(length) if window is None or draw.flag() else None
    return draw.node(x, np.array(step), window, given, onesided=onesided)


@recipe("HannWindow", "HammingWindow", "BlackmanWindow")
def window(draw: CaseDrawer) -> Case:
    size = np.array(max(draw.length(), 2), draw.choice(np.int64, np.int32))
    options = draw.attributes("periodic")
    options["output_datatype"] = _output_type(draw)
    if draw.op_type == "HammingWindow" and not draw.theme.portable and draw.flag():
        return draw.node(size, opset=29, **options, **draw.attributes("alpha", "beta"))
    return draw.node(size, **options)


@recipe("MelWeightMatrix")
def mel_weight_matrix(draw: CaseDrawer) -> Case:
    sizes = draw.integer(1, 12), 2 * draw.length(), draw.choice(16000, 22050)
    edges = np.float32(draw.choice(0, 20, 133.3)), np.float32(draw.choice(7600, 3500.5))
    return draw.node(*map(np.array, (*sizes, *edges)), output_datatype=_output_type(draw))
