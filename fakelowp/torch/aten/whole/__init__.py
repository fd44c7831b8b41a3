"""Operators that PyTorch splits or fuses in its own way on each device, defined once for all
routes. Importing this defines them."""

from fakelowp.torch.aten.whole import attention, optimizers, rms_norm  # noqa: F401
