"""From what the user has of a Stan model to a program, and to what is known of its evidence."""

import json
import os
import re
from collections.abc import Mapping
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

import bridgestan
import numpy as np
import stanio
import stanli

from flowqmc.targets.adapters.adapted import Evidence
from flowqmc.targets.adapters.stan.constants import with_constants
from flowqmc.targets.adapters.stan.priors import doubts_of_priors
from flowqmc.targets.adapters.stan.program import Program
from flowqmc.targets.adapters.stan.tokens import Tokens, with_includes

_SECONDS_PER_CALL, _SECONDS_PER_BYTE_OF_DATA, _SECONDS_PER_SOLVE = 1e-5, 2e-9, 1e-4
_SOLVER = re.compile(r"\b(ode_|dae|integrate_|solve_|algebra_solver)\w*\s*\(")


class Loaded(NamedTuple):
    """A program, with the modelled `seconds` of one evaluation."""

    program: Program
    evidence: Evidence
    seconds: float


def load(model: Any, data: Any) -> Loaded:
    """`model` is a path, Stan code or a `bridgestan.StanModel`."""
    if isinstance(model, bridgestan.StanModel):
        if data is not None:
            raise ValueError("a BridgeStan model already has its data, so omit data=")
        return _from_bridgestan(model)
    if isinstance(model, str) and "{" in model and not os.path.isfile(model):
        code, path = model, Path("string")
    elif isinstance(model, str | os.PathLike):
        code, path = Path(model).read_text(encoding="utf-8-sig"), Path(model)
    else:
        raise TypeError(
            f"model must be a path, Stan code or a bridgestan.StanModel; got {type(model).__name__}"
        )
    try:
        return _from_code(code, path.resolve().parent, _as_json(data))
    except RuntimeError as error:
        raise ValueError(str(error).strip().replace("in 'string'", f"in '{path}'")) from None


def _from_code(code: str, folder: Path, data: str) -> Loaded:
    """stanli always drops what constants it can, so the code must give it none to drop."""
    as_written = stanli.stan_to_mir(code, include_paths=folder)
    tokens = Tokens(code := with_includes(code, folder))
    seconds = _seconds(data) + _SECONDS_PER_SOLVE * bool(_SOLVER.search(code))

    def program(mir: str) -> Program:
        return Program(partial(stanli.bridgestan_model, mir=mir, data=data), True)

    try:
        whole = program(stanli.stan_to_mir(with_constants(code)))
    except RuntimeError as error:
        if any(statement.is_truncated for statement in tokens.distribution_statements()):
            raise  # as written, stanli may get the posterior itself wrong
        cause = " ".join(str(error).rpartition("-----\n")[2].split())[:200]
        reason = (
            f"its constants could not be put back ({cause}). Write each `~` statement as "
            "`target +=` with `_lpdf` or `_lpmf`"
        )
        return Loaded(program(as_written), Evidence.withheld(reason), seconds)
    if any(tokens.words[position] == "unit_vector" for position in tokens.block("parameters")):
        reason = "Stan gives a unit_vector a length of its own, whose density is not normalised"
        return Loaded(whole, Evidence.withheld(reason), seconds)
    return Loaded(whole, Evidence(notes=doubts_of_priors(code)), seconds)


def _from_bridgestan(model: Any) -> Loaded:
    build = partial(bridgestan.StanModel, model.lib_path, model.data, seed=model.seed, warn=False)
    if model.model_info().startswith("stanli"):
        reason = "a model built by stanli drops constants. Pass its Stan code or file instead"
        return Loaded(Program(build, True), Evidence.withheld(reason), _seconds(model.data))
    note = (
        "The evidence is that of the program as written: Stan does not normalise a prior that a "
        "constraint cuts, nor a flat one, nor the length of a unit_vector."
    )
    return Loaded(Program(build, False), Evidence(notes=(note,)), _seconds(model.data))


def _seconds(data: str) -> float:
    return _SECONDS_PER_CALL + _SECONDS_PER_BYTE_OF_DATA * len(data)


def _as_json(data: Any) -> str:
    """With infinities and NaN as strings, the one form of them that stanli reads."""
    if isinstance(data, str | os.PathLike):
        text: str | bytes = Path(data).read_bytes()
    elif isinstance(data, Mapping | None):
        text = stanio.dump_stan_json({name: _as_array(v) for name, v in (data or {}).items()})
    else:
        raise TypeError(
            f"data must be a dict or the path of a JSON file; got {type(data).__name__}"
        )
    try:
        return json.dumps(json.loads(text, parse_constant=str))
    except ValueError as error:
        raise ValueError(f"{data} is not a JSON file: {error}") from None


def _as_array(value: Any) -> Any:
    """stanio knows NumPy's arrays, but not JAX's."""
    return np.asarray(value) if hasattr(value, "__array__") else value
