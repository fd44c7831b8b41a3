"""Type aliases that every layer uses."""

from typing import Any, TypeAlias

import numpy as np
from numpy.typing import NDArray

Array: TypeAlias = NDArray[Any]


Floats: TypeAlias = NDArray[np.float32]


Shape: TypeAlias = tuple[int, ...]
# A NumPy array (ml_dtypes too), a CPU torch tensor, or Python numbers.
ArrayLike: TypeAlias = Any
