"""The exceptions and warnings that flowqmc raises."""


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
