"""Migrating the JSON tree of a version 1 file to version 2.

Version 1 named each record by the Python class that held it then. All that is known of those
classes is written here, and nothing is imported, so that later changes to them cannot reach it.
"""

from collections.abc import Mapping
from typing import Any

import numpy as np

_EMPTY_ARRAY = {"numpy": "empty"}  # version 1 numbered its arrays, so this name is free
_EMPTY_TUPLE = {"tuple": []}

# The nodes that stood for absent fields, by class.
_DEFAULTS: Mapping[str, Mapping[str, Any]] = {
    "Chart": {"flow": None},
    "DiscreteMap": {"stepper": "euler", "untied": False},
    "Layout": {"names": None, "stem": "x"},
    "Solver": {"stepper": "rk4", "context": None},
    "Survey": {
        "signature": _EMPTY_ARRAY,
        "uncovered_mass": 0.0,
        "settled": True,
        "earlier_log_evidence": _EMPTY_TUPLE,
        "mass_at_bounds": 0.0,
        "searched": True,
    },
    "Tail": {"top_share": 0.0},
    "Transport": {
        "point_set": "sobol",
        "cuts": _EMPTY_ARRAY,
        "survey": {"class": "Survey", "fields": {}},
    },
    "Triangular": {"skew": None, "power": None, "radial": None},
}

_PART_OF_CLASS: Mapping[str, str] = {
    "Base": "base",
    "Bottleneck": "bottleneck_embedding",
    "Box": "box",
    "Chart": "stratum",
    "ConditionalFlow": "conditional_flow",
    "ConditionalGaussian": "conditional_gaussian",
    "ContextNetwork": "context_network",
    "ContextScaler": "context_scaler",
    "Coordinates": "coordinates",
    "Diagnostics": "diagnostics",
    "DiscreteMap": "discrete_map",
    "Encoder": "encoder",
    "Estimate": "estimate",
    "Flow": "flow",
    "GatedNetwork": "gated_network",
    "GaussianNetwork": "gaussian_network",
    "History": "training_history",
    "LatentFlow": "latent_flow",
    "Layout": "layout",
    "Level": "level",
    "Linear": "linear",
    "Mixture": "mixture",
    "NoveltyCheck": "novelty_check",
    "Predictions": "prediction_embedding",
    "ProjectionEmbedding": "projection_embedding",
    "Regression": "regression",
    "ResidualNetwork": "residual_network",
    "Result": "result",
    "RidgeNetwork": "ridge_network",
    "Solver": "solver",
    "Survey": "fit_report",
    "Tail": "tail",
    "Transport": "transport",
    "Triangular": "triangular_map",
    "Warp": "warp",
    "_Block": "residual_block",
    "_Bounded": "bounded_field",
    "_GatedBlock": "gated_block",
}

# By part: the fields of version 1 that are gone.
# A transport is now audited whenever it is used, which replaces these two.
_DROPPED = {"fit_report": ("uncovered_mass", "earlier_log_evidence")}

# By part: the fields of version 1 whose entries have other names.
_RENAMED: dict[str, Mapping[str, str]] = {
    "fit_report": {"signature": "fingerprint"},
    "result": {"flat_points": "points"},
    "transport": {"charts": "strata", "survey": "report"},
    "triangular_map": {"frame": "factor", "inverse_frame": "inverse_factor"},
}

# By part: the entries that version 1 did not have, with the nodes that its files get for them.
# A node is as version 2 writes it, such as `_EMPTY_TUPLE` or {"float": "nan"}.
_ADDED: dict[str, Mapping[str, Any]] = {
    "diagnostics": {"smallest_basin": {"float": "nan"}, "evidence_notes": _EMPTY_TUPLE},
    "estimate": {"may_be_zero": False},
    "fit_report": {"modes": None, "mode_points": _EMPTY_ARRAY, "smallest_basin": {"float": "nan"}},
    "result": {"mode_shares": _EMPTY_ARRAY},
    "transport": {"balanced": False},
}


def migrate(tree: Any, arrays: Mapping[str, np.ndarray]) -> tuple[Any, dict[str, np.ndarray]]:
    """The tree and the arrays as version 2 has them. The decoder then checks the entries."""
    return _node(tree), {**arrays, _EMPTY_ARRAY["numpy"]: np.empty(0)}


def _node(node: Any) -> Any:
    match node:
        case {"class": name, "fields": dict(fields)}:
            return _part(name, fields)
        case dict():
            return {key: _node(item) for key, item in node.items()}
        case list():
            return [_node(item) for item in node]
    return node


def _part(name: str, fields: dict[str, Any]) -> dict[str, Any]:
    if name not in _PART_OF_CLASS:
        raise ValueError(f"it names {name!r}, which is not one of flowqmc's classes")
    part = _PART_OF_CLASS[name]
    dropped, renamed = _DROPPED.get(part, ()), _RENAMED.get(part, {})
    entries = {
        renamed.get(field, field): _node(node)
        for field, node in {**_DEFAULTS.get(name, {}), **fields}.items()
        if field not in dropped
    }
    return {"part": part, "fields": {**entries, **_ADDED.get(part, {})}}
