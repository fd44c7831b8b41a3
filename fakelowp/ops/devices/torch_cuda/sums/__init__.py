"""The kernels that add along an axis. Their orders follow from how they share it among threads."""

from fakelowp.ops.devices.torch_cuda.sums import (  # noqa: F401
    normalization,
    reductions,
    scans,
    softmax,
)
