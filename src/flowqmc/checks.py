"""Checks of users' arguments that several parts share."""

import math
from numbers import Integral
from typing import Any


def check_count(name: str, value: Any, least: int, most: float = math.inf) -> int:
    """`value` as an int; raises unless it is a whole number in the range."""
    if isinstance(value, Integral) and not isinstance(value, bool) and least <= int(value) <= most:
        return int(value)
    allowed = f"of at least {least}" if most == math.inf else f"from {least} to {most}"
    raise ValueError(f"{name} must be a whole number {allowed}, got {value!r}")
