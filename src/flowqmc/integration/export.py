"""A result in other programs' terms: ArviZ's containers, and JSON."""

import dataclasses
import math
from importlib import metadata
from typing import TYPE_CHECKING, Any

import numpy as np

from flowqmc.checks import check_count
from flowqmc.errors import needing_extra
from flowqmc.weights import effective_size, from_logs

if TYPE_CHECKING:
    from flowqmc.integration.result import Result

_USUAL_DRAWS = 4000
_CHAINS = 4  # ArviZ's summaries want several


def to_arviz(result: "Result", draws: int | None, seed: int) -> Any:
    """An `InferenceData` under ArviZ 0.x, and a `DataTree` from 1.0 on."""
    with needing_extra("arviz"):
        import arviz

    if draws is None:
        effective = int(effective_size(from_logs(result.log_weights)))
        draws = max(min(_USUAL_DRAWS, effective) // _CHAINS, 4) * _CHAINS
    check_count("draws", draws, 1)
    chains = math.gcd(draws, _CHAINS)
    posterior = {
        str(name): values.reshape(chains, -1, *values.shape[1:])
        for name, values in _by_name(result.sample(draws, seed), result.point_layout.names).items()
    }
    from_dict: Any = arviz.from_dict
    is_old = arviz.__version__.startswith("0.")
    data = from_dict(posterior=posterior) if is_old else from_dict({"posterior": posterior})
    data["posterior"].attrs.update(
        inference_library="flowqmc",
        inference_library_version=metadata.version("flowqmc"),
        log_evidence=result.log_evidence,
        log_evidence_stderr=result.log_evidence_stderr,
        reliable=int(result.reliable),  # NetCDF has no Boolean attributes
    )
    return data


def to_json(result: "Result") -> dict[str, Any]:
    """The estimates and diagnostics as strict JSON, in which what is not finite is null."""
    names = result.layout.names
    estimates = ("mean", "stderr", "integral", "integral_stderr")
    scalars = ("log_evidence", "log_evidence_stderr", "reliable", "converged", "stop_reason")
    record = {
        name: getattr(result, name)
        for name in (*scalars, "n_evaluations", "seed", *estimates, "modes")
    }
    record["names"] = names
    return _plain(record | {"diagnostics": dataclasses.asdict(result.diagnostics)})


def _by_name(points: Any, names: tuple[str, ...] | None) -> dict[Any, np.ndarray]:
    if isinstance(points, dict):
        return points
    if names is None:
        return {"x": points}
    return dict(zip(names, points.reshape(len(points), -1).T, strict=True))


def _plain(value: Any) -> Any:
    if isinstance(value, np.ndarray | np.generic):
        return _plain(value.tolist())
    if hasattr(value, "_asdict"):
        return _plain(value._asdict())
    if isinstance(value, dict):
        return {str(key): _plain(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [_plain(item) for item in value]
    return None if isinstance(value, float) and not math.isfinite(value) else value
