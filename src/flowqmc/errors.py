"""The exceptions and warnings that flowqmc raises."""


class DensityError(ValueError):
    """The user's density or integrand cannot be integrated as it stands."""


class BudgetError(ValueError):
    """The budget ran out before anything could be estimated."""


class UnreliableResultWarning(UserWarning):
    """A result failed one of the checks behind its error bars."""


class UnusualObservationWarning(UserWarning):
    """An observation is unlike the simulations that a posterior was trained on."""
