"""ATen operators in terms of fakelowp's, for torch.compile, to_onnx and the device alike."""

from fakelowp.torch.aten import arithmetic, convolution, layers, movement  # noqa: F401
from fakelowp.torch.aten.decompositions import decompositions
from fakelowp.torch.aten.table import MOVES, lower, lowering_of

__all__ = ["MOVES", "decompositions", "lower", "lowering_of"]
