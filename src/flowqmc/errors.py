"""The exceptions and warnings that flowqmc raises."""

from collections.abc import Iterator
from contextlib import contextmanager


class DensityError(ValueError):
    """The user's density or integrand cannot be integrated as it stands."""


class BudgetError(ValueError):
    """The budget ran out before anything could be estimated."""


class UnreliableResultWarning(UserWarning):
    """A result failed one of the checks behind its error bars."""


class UnusualObservationWarning(UserWarning):
    """An observation is unlike the simulations that a posterior was trained on."""


class FileFormatError(ValueError):
    """A file is not ours, is damaged, or comes from a newer version."""


class CheckpointError(ValueError):
    """A checkpoint belongs to another run."""


@contextmanager
def needing_extra(extra: str) -> Iterator[None]:
    """Around the imports of optional libraries: say how to install one that is missing."""
    try:
        yield
    except ModuleNotFoundError as error:
        raise ModuleNotFoundError(
            f"{error}. It comes with flowqmc's {extra!r} extra: in flowqmc's folder, run "
            f"pip install '.[{extra}]'"
        ) from error
