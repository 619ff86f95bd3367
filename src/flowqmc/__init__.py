"""Expectations and evidence by learned transport maps and quasi-Monte Carlo.

Public names are imported on first use, so that importing the package does not start JAX.
"""

import importlib
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from flowqmc.density.conditional import ConditionalFlow as ConditionalFlow
    from flowqmc.density.fitting import fit_density as fit_density
    from flowqmc.density.flow import Flow as Flow
    from flowqmc.density.method import DensityMethod as DensityMethod
    from flowqmc.errors import BudgetError as BudgetError
    from flowqmc.errors import CheckpointError as CheckpointError
    from flowqmc.errors import DensityError as DensityError
    from flowqmc.errors import FileFormatError as FileFormatError
    from flowqmc.errors import UnreliableResultWarning as UnreliableResultWarning
    from flowqmc.errors import UnusualObservationWarning as UnusualObservationWarning
    from flowqmc.fields.gated import ProjectionEmbedding as ProjectionEmbedding
    from flowqmc.fitting.method import Method as Method
    from flowqmc.inference.calibration import Calibration as Calibration
    from flowqmc.inference.calibration import check_calibration as check_calibration
    from flowqmc.inference.posterior import fit_posterior as fit_posterior
    from flowqmc.inference.simulation import simulate as simulate
    from flowqmc.integration.integrate import fit_transport as fit_transport
    from flowqmc.integration.integrate import integrate as integrate
    from flowqmc.integration.integrate import probability as probability
    from flowqmc.integration.result import BayesFactor as BayesFactor
    from flowqmc.integration.result import Mode as Mode
    from flowqmc.integration.result import Result as Result
    from flowqmc.integration.result import bayes_factor as bayes_factor
    from flowqmc.maps.transport import Transport as Transport
    from flowqmc.storage.format import load as load
    from flowqmc.targets.target import Target as Target

_MODULE_OF = {
    "Target": "targets.target",
    "Transport": "maps.transport",
    "integrate": "integration.integrate",
    "fit_transport": "integration.integrate",
    "probability": "integration.integrate",
    "Mode": "integration.result",
    "Method": "fitting.method",
    "Result": "integration.result",
    "BayesFactor": "integration.result",
    "bayes_factor": "integration.result",
    "fit_density": "density.fitting",
    "DensityMethod": "density.method",
    "Flow": "density.flow",
    "ConditionalFlow": "density.conditional",
    "simulate": "inference.simulation",
    "fit_posterior": "inference.posterior",
    "check_calibration": "inference.calibration",
    "Calibration": "inference.calibration",
    "ProjectionEmbedding": "fields.gated",
    "UnusualObservationWarning": "errors",
    "load": "storage.format",
    "BudgetError": "errors",
    "CheckpointError": "errors",
    "FileFormatError": "errors",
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
