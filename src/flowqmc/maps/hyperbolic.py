"""sinh and arcsinh from exp and log, which are several times quicker on most processors.

They take NumPy or JAX arrays. Near zero their errors are small in absolute terms only.
"""

from typing import Any


def sinh(x: Any) -> Any:
    """The hyperbolic sine."""
    grown = x.__array_namespace__().exp(x)
    return (grown - 1 / grown) / 2


def arcsinh(x: Any) -> Any:
    """Its inverse, for values whose squares are finite."""
    xp = x.__array_namespace__()
    sign = xp.copysign(1, x)
    return sign * xp.log(sign * x + xp.sqrt(1 + x * x))
