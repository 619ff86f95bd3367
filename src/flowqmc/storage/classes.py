"""The only classes that a file can name.

Files hold the bare names, so that a class can move to another module without breaking them.
"""

import importlib
from collections.abc import Mapping

_NAMES_BY_MODULE = {
    "maps.base": ["Base"],
    "maps.box": ["Box"],
    "maps.triangular": ["Triangular"],
    "density.conditional": ["ConditionalFlow", "ContextNetwork"],
    "density.context": ["ContextScaler"],
    "density.coordinates": ["Coordinates"],
    "density.fitting": ["_ConditionedField"],
    "density.flow": ["Flow"],
    "density.gaussian": ["Bottleneck", "ConditionalGaussian", "GaussianNetwork", "Predictions"],
    "density.novelty": ["NoveltyCheck"],
    "density.regression": ["Regression"],
    "density.solver": ["Solver"],
    "density.warp": ["Warp"],
    "estimation.estimate": ["Estimate"],
    "estimation.run": ["Extension"],
    "estimation.sums": ["Sums", "Tally"],
    "estimation.tails": ["Tail"],
    "estimation.tasks": ["Kept", "Reference"],
    "fields.descent": ["History"],
    "fields.discrete": ["DiscreteMap"],
    "fields.gated": ["Encoder", "GatedNetwork", "ProjectionEmbedding", "_GatedBlock"],
    "fields.networks": ["Linear", "ResidualNetwork", "_Block"],
    "fields.ridge": ["RidgeNetwork"],
    "integration.checkpoint": ["Checkpoint"],
    "integration.flow_fit": ["_Bounded"],
    "integration.result": ["Result"],
    "integration.snapshot": ["Snapshot"],
    "integration.verdict": ["Diagnostics", "Level"],
    "targets.model": ["Evaluation"],
    "targets.outputs": ["Layout"],
    "targets.fingerprint": ["Witness"],
    "maps.latent_flow": ["LatentFlow"],
    "maps.mixture": ["Mixture"],
    "maps.transport": ["Chart", "Survey", "Transport"],
}
MODULE_OF: Mapping[str, str] = {
    name: f"flowqmc.{module}" for module, names in _NAMES_BY_MODULE.items() for name in names
}


def is_listed(cls: type) -> bool:
    """Whether instances of `cls` are stored field by field."""
    return MODULE_OF.get(cls.__name__) == cls.__module__


def listed_class(name: str) -> type:
    """The class of this name, which must be on the list."""
    if name not in MODULE_OF:
        raise ValueError(f"it names {name!r}, which is not one of flowqmc's classes")
    return getattr(importlib.import_module(MODULE_OF[name]), name)
