"""`F.scaled_dot_product_attention`, as the open kernels in PyTorch compute it."""

from fakelowp.ops.devices.torch_cuda.attention import choice  # noqa: F401
