"""Reading the data folder: one `NAME.json` for each posterior.

The data and reference moments come from posteriordb (github.com/stan-dev/posteriordb). A file has

- `data`: the arrays and constants that the model names, with matrices as lists of rows;
- `reference`, and maybe `reference_derived`: `mean`, `sd` and `mcse_mean` for each scalar, under
  labels such as `sigma` and `beta[0]`.
"""

import json
from pathlib import Path

import numpy as np


def read_data(name, folder):
    """Return the posterior's data as NumPy arrays."""
    return {key: np.asarray(value) for key, value in _read(name, folder)["data"].items()}


def read_reference(name, folder):
    """Return the statistics of each scalar, derived ones included, by label."""
    record = _read(name, folder)
    return record["reference"] | record.get("reference_derived", {})


def _read(name, folder):
    return json.loads((Path(folder) / f"{name}.json").read_text(encoding="utf-8"))
