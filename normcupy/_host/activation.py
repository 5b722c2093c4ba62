"""The activations, each with its slope."""

import math
from typing import Any

import numpy as np

from normcupy._host.numeric import Array

# tanh GELU is x * sigmoid(x * (GELU_LINEAR + GELU_CUBIC * x^2)).
GELU_LINEAR = 2 * math.sqrt(2 / math.pi)
GELU_CUBIC = GELU_LINEAR * 0.044715
# The sigmoid is 0 or 1 long before x^2 reaches this; the cap keeps inf * 0 out of the slope.
_LARGEST_SQUARE = 1e4

_erfc = np.frompyfunc(math.erfc, 1, 1)


def activate(name: str | None, x: Array, alpha: float = 1.0) -> tuple[Any, Any]:
    """The activation's value and slope at x."""
    if name is None:
        return x, 1
    if name == "relu":
        return np.maximum(x, 0), np.heaviside(x, 0)
    if name == "gelu":
        below = np.asarray(_erfc(x.astype(np.float64) * -math.sqrt(0.5)), x.dtype) * 0.5
        return x * below, below + x * np.exp(-0.5 * x * x) / math.sqrt(2 * math.pi)
    if name == "silu":
        argument, argument_slope = alpha * x, alpha
    else:
        square = np.minimum(x * x, _LARGEST_SQUARE)
        argument, argument_slope = (
            x * (GELU_LINEAR + GELU_CUBIC * square),
            GELU_LINEAR + 3 * GELU_CUBIC * square,
        )
    sigmoid = 1 / (1 + np.exp(-argument))
    value = x * sigmoid
    return value, sigmoid + value * (1 - sigmoid) * argument_slope
