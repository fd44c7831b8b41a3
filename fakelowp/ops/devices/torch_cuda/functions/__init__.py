"""CUDA's float32 functions, and PyTorch's activations on top of them.

Each is the sequence of float32 operations that the compiled kernels run. Constants are given by
their bits, as a decimal would leave a doubt. Where the kernels compute on a float's bits, these use
`exponent` and `scaled`, which give the same values.
"""

from fakelowp.ops.devices.torch_cuda.functions import (  # noqa: F401
    activations,
    exponentials,
    logarithms,
    trigonometry,
)
