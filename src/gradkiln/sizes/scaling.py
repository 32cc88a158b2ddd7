"""Multiplies a size by a float, as the resizing operators of model files do."""

import numpy as np

from gradkiln.sizes.dims import is_dynamic

# Float32 holds every integer up to this.
_MAX_EXACT = 2**24


def scaled_in_float32(size: int, scale: float) -> int:
    """Return `int(size * scale)` with the product taken in float32, where 10 * 0.7 is exactly 7.

    A run-time size stays one if the product is exact, as it is for 2, 1.5 or 0.25. Any other scale pins it.
    """
    numerator, denominator = float(np.float32(scale)).as_integer_ratio()
    if is_dynamic(size) and 0 < numerator <= 2**8 and size * numerator <= _MAX_EXACT:
        return size * numerator // denominator
    return int(np.float32(int(size)) * np.float32(scale))
