"""Draws from the files that samplers write: CSV, .npy and ArviZ's NetCDF."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

import numpy as np

from flowqmc.errors import needing_extra
from flowqmc.storage.table import Table, read_table

_NETCDF = (".nc", ".nc4", ".netcdf", ".h5", ".hdf5")
_WORKBOOKS = (".xls", ".xlsx", ".ods", ".numbers")


def read_draws(path: Path) -> Any:
    """An array, a `Table` or an xarray dataset, by the file's extension."""
    if not path.is_file():
        raise FileNotFoundError(f"there is no file {path}")
    suffix = path.suffix.lower()
    if suffix in _WORKBOOKS:
        raise ValueError(f"{path} is a workbook; save its sheet as CSV UTF-8")
    if suffix == ".npy":
        return _read_array(path)
    if suffix in _NETCDF:
        return _read_posterior(path)
    return read_table(path)


def read_columns(path: Path) -> Mapping[str, np.ndarray]:
    """The same files as named columns of equal length, with any chains joined."""
    draws = read_draws(path)
    if isinstance(draws, Table):
        return draws
    if not isinstance(draws, np.ndarray):
        arrays = {name: a.transpose("chain", "draw", ...).values for name, a in draws.items()}
    elif draws.dtype.names:
        arrays = {name: draws[name].reshape(1, -1) for name in draws.dtype.names}
    elif 1 <= draws.ndim <= 3:
        arrays = {"x": draws if draws.ndim == 3 else draws[None]}
    else:
        raise ValueError(f"{path} must hold an array (rows, columns), not of shape {draws.shape}")
    return {
        f"{name}{list(index) or ''}": array[:, :, *index].ravel()
        for name, array in arrays.items()
        for index in np.ndindex(array.shape[2:])
    }


def _read_array(path: Path) -> np.ndarray:
    try:
        with path.open("rb") as file:
            return np.lib.format.read_array(file, allow_pickle=False)
    except ValueError as error:
        raise ValueError(f"{path} is not a whole .npy file of numbers: {error}") from None


def _read_posterior(path: Path) -> Any:
    with needing_extra("arviz"):
        import h5netcdf  # noqa: F401
        import xarray
    try:
        return xarray.load_dataset(path, group="posterior", engine="h5netcdf")
    except OSError as error:
        raise ValueError(f"{path} is not a NetCDF file with a posterior group: {error}") from None
