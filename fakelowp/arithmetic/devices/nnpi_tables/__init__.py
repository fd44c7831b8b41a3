"""NNPI's coefficients for sigmoid, tanh and swish: figures from PyTorch 1.13.1 (see NOTICE)."""

import csv
from functools import cache
from importlib.resources import files
from typing import Literal

import numpy as np
from numpy.typing import NDArray

TableFunction = Literal["sigmoid", "tanh", "swish"]


@cache
def coefficients(function: TableFunction) -> NDArray[np.float32]:
    """One row per column of bits in the file: the knots, or tanh's bases and slopes."""
    rows = list(csv.DictReader((files(__name__) / f"{function}.csv").read_text().splitlines()))
    widths = {name: 2 if "fp16" in name else 4 for name in rows[0] if name.endswith("_bits")}
    columns = [
        np.array([int(row[name], 16) for row in rows], f"u{width}").view(f"f{width}")
        for name, width in widths.items()
    ]
    return np.array(columns, np.float32)
