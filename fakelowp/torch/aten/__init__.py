"""ATen operators in terms of fakelowp's, for every route. Importing this registers them."""

from fakelowp.torch.aten.lowerings import arithmetic, convolution, layers, movement, quantized  # noqa: F401
