"""Turning raw contexts, such as simulated data, into features of unit size."""

from dataclasses import dataclass

import numpy as np

from flowqmc.density.subsets import some_rows
from flowqmc.density.warp import Warp, median_and_spread

LARGEST_FEATURE = 20.0

_FITTING_ROWS, _FEW_ROWS = 2048, 256
_FITTING_ELEMENTS = 2**22
_WILD = 1e5  # a value this many times farther out than the usual ones sets no scale
_CHUNK_ELEMENTS = 2**16  # stays in the cache


@dataclass(frozen=True, eq=False)
class ContextScaler:
    """Warps the chosen `columns` of contexts of one `shape`; with None, all, keeping the shape."""

    shape: tuple[int, ...]
    columns: np.ndarray | None
    warp: Warp

    @classmethod
    def tabular(cls, context: np.ndarray, columns: np.ndarray | None = None) -> "ContextScaler":
        """Features for columns that each have a meaning of their own.

        A skewed or heavy-tailed column appears twice: warped to be nearly normal, and on its own
        scale, where its sums with other columns keep their meaning. Constant ones are left out.
        """
        table = context.reshape(len(context), -1)
        if columns is None:
            columns = np.flatnonzero(np.ptp(table, axis=0) > 0)
        table = some_rows(table, _FITTING_ROWS)[:, columns].astype(float)
        median, spread = median_and_spread(table)
        deviations = np.abs(table - median)
        usual = np.maximum(np.quantile(deviations, 0.95, axis=0), spread)
        table = np.where(deviations > _WILD * usual, median, table)
        warp = Warp.fit(table, skew=True)
        twice = np.flatnonzero(warp.bend <= 3 * spread)
        both = np.concatenate([np.arange(len(columns)), twice])
        centre = np.concatenate([warp.centre, median[twice]])
        bend = np.concatenate([warp.bend, 3 * spread[twice]])
        return cls(
            context.shape[1:], columns[both], Warp.standardising(table[:, both], centre, bend)
        )

    @classmethod
    def columnwise(cls, context: np.ndarray) -> "ContextScaler":
        """One robustly standardised feature for each column."""
        rows = int(np.clip(_FITTING_ELEMENTS // context[0].size, _FEW_ROWS, _FITTING_ROWS))
        table = some_rows(context.reshape(len(context), -1), rows).astype(float)
        return cls(context.shape[1:], np.arange(table.shape[1]), Warp.robust(table))

    @classmethod
    def shared(cls, context: np.ndarray) -> "ContextScaler":
        """One centre and scale for all elements, so that a series or an image keeps its form."""
        elements = some_rows(context, _FEW_ROWS).reshape(-1, 1).astype(float)
        return cls(context.shape[1:], None, Warp.robust(elements))

    def __call__(self, context: np.ndarray) -> np.ndarray:
        """Float32 features of a batch of contexts."""
        if self.columns is None:
            shape = context.shape
        else:
            context, shape = context.reshape(len(context), -1), (len(context), len(self.columns))
        features = np.empty(shape, np.float32)
        size = max(_CHUNK_ELEMENTS // context[0].size, 1)
        for start in range(0, len(context), size):
            chunk = context[start : start + size]
            warped = self.warp.forward(chunk if self.columns is None else chunk[:, self.columns])
            features[start : start + size] = np.clip(warped, -LARGEST_FEATURE, LARGEST_FEATURE)
        return features
