"""A torch device's matrix product, for probe."""

from collections.abc import Callable
from typing import Any

import torch

from fakelowp._types import Floats
from fakelowp.arithmetic.formats import BF16, FP16, FP32, TF32, Format

_DTYPES = {FP32: torch.float32, TF32: torch.float32, FP16: torch.float16, BF16: torch.bfloat16}


def device_box(
    device: str, input: Format, output: Format
) -> Callable[[Floats, Floats, Floats], Any]:
    """torch.addmm, which adds c in its epilogue."""
    if input not in _DTYPES or output not in (input, FP32) or output == TF32:
        raise ValueError(
            "a torch device takes fp32, tf32, fp16 or bf16, and gives the same or fp32"
        )
    try:
        torch.empty(1, device=device)
    except (RuntimeError, AssertionError) as error:
        raise ValueError(f"the device {device!r} cannot be used: {error}") from None
    narrow, wide = _DTYPES[input], _DTYPES[output]
    options: dict[str, Any] = {} if narrow == wide else {"out_dtype": wide}

    def run(a: Floats, b: Floats, c: Floats) -> Any:
        left, right, start = (
            torch.from_numpy(x).to(device, dtype)
            for x, dtype in ((a, narrow), (b, narrow), (c, wide))
        )
        before = torch.get_float32_matmul_precision()
        torch.set_float32_matmul_precision("high" if input == TF32 else "highest")
        try:
            return torch.addmm(start, left, right, **options).float().cpu()
        except RuntimeError as error:
            raise ValueError(
                f"{device} cannot multiply {input} to {output}: {str(error)[:200]}"
            ) from None
        finally:
            torch.set_float32_matmul_precision(before)

    return run
