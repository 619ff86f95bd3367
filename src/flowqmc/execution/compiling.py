"""`jax.jit` with the compiler options that users' programs need on the CPU."""

from collections.abc import Callable
from functools import cache
from typing import Any

import jax

# Before JAX 0.12, this fusion gives wrong sums over some matrix products.
_SAFE = {"xla_cpu_experimental_ynn_fusion_type": ""}
_FAST = {"xla_cpu_prefer_vector_width": 512}
_QUICK = {"xla_backend_optimization_level": 0, "xla_cpu_use_fusion_emitters": False}


def jit(function: Callable[..., Any], *, rarely_run: bool = False) -> Any:
    """Compile `function`; several times sooner, into slower code, if it is `rarely_run`."""
    safe = _SAFE if jax.__version_info__ < (0, 12) else {}
    return jax.jit(function, compiler_options=_known(**safe, **(_QUICK if rarely_run else _FAST)))


def fast_options() -> dict[str, Any] | None:
    """Those for our own networks, whose products are of kinds that XLA gets right."""
    return _known(**_FAST)


@cache
def _known(**wanted: Any) -> dict[str, Any] | None:
    if jax.default_backend() != "cpu":
        return None
    if _are_known(wanted):
        return wanted
    return {name: value for name, value in wanted.items() if _are_known({name: value})} or None


def _are_known(options: dict[str, Any]) -> bool:
    """XLA's options come and go between releases, and an unknown one is an error."""
    try:
        jax.jit(lambda: None, compiler_options=options).lower().compile()
    except jax.errors.JaxRuntimeError:
        return False
    return True
