"""Expectations and evidence by learned transport maps and quasi-Monte Carlo.

Public names are imported on first use, so that importing the package does not start JAX.
"""

import importlib
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from flowqmc.errors import BudgetError as BudgetError
    from flowqmc.errors import DensityError as DensityError
    from flowqmc.errors import UnreliableResultWarning as UnreliableResultWarning

_MODULE_OF = {
    "BudgetError": "errors",
    "DensityError": "errors",
    "UnreliableResultWarning": "errors",
}
__all__ = sorted(_MODULE_OF)  # pyright: ignore[reportUnsupportedDunderAll]


def __getattr__(name: str) -> Any:
    if name not in _MODULE_OF:
        raise AttributeError(f"module 'flowqmc' has no attribute {name!r}")
    return getattr(importlib.import_module(f"flowqmc.{_MODULE_OF[name]}"), name)


def __dir__() -> list[str]:
    return __all__
