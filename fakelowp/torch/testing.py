"""Helpers for tests that compare the CPU with the fakelowp device."""

from collections.abc import Sequence

import torch

from fakelowp.torch.eager.device.memory import DEVICE

__all__ = ["assert_relatively_close", "random_pair"]


def random_pair(
    dtype: torch.dtype,
    shape: Sequence[int],
    low: float = -1,
    high: float = 1,
    *,
    requires_grad: bool = False,
    seed: int | None = None,
) -> tuple[torch.Tensor, torch.Tensor]:
    """Equal, independent tensors on the CPU and on the device, uniform from `low` up to `high`."""
    if dtype == torch.uint8:
        low = max(low, 0)
    generator = None if seed is None else torch.Generator().manual_seed(seed)
    values = torch.empty(tuple(shape), dtype=torch.float64).uniform_(low, high, generator=generator)
    values = (
        values > (low + high) / 2
        if dtype == torch.bool
        else (values if dtype.is_floating_point else values.floor()).to(dtype)
    )
    twin = values.to(DEVICE)
    return values.requires_grad_(requires_grad), twin.requires_grad_(requires_grad)


def assert_relatively_close(
    actual: torch.Tensor, expected: torch.Tensor, rtol: float = 1e-3
) -> None:
    """No element is further off than `rtol` times the largest finite magnitude expected.

    The tensors may be on any devices, but must agree in shape and dtype.
    """
    actual, expected = (x.detach().cpu().to_dense() for x in (actual, expected))
    sizes = expected.double().abs()
    largest = float(sizes[sizes.isfinite()].max()) if sizes.isfinite().any() else 0.0
    torch.testing.assert_close(actual, expected, rtol=0, atol=rtol * largest, equal_nan=True)
