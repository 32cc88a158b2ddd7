"""Multiplies a size by a float, as the resizing operators of model files do."""

import numpy as np

# With a numerator up to this, a scale's product with the side of any image fits in float32's 24 bits.
_MAX_NUMERATOR = 2**8


def scaled_in_float32(size: int, scale: float) -> int:
    """Return `int(size * scale)` with the product taken in float32, where 10 * 0.7 is exactly 7.

    For a scale of few binary digits, such as 2, 1.5 or 0.25, the product is exact. Any other pins a run-time size.
    """
    numerator, denominator = float(np.float32(scale)).as_integer_ratio()
    if 0 < numerator <= _MAX_NUMERATOR:
        return size * numerator // denominator
    return int(np.float32(int(size)) * np.float32(scale))
