"""Running tasks in this process, or on an executor."""

from flowqmc.execution.choice import Workers, running_on
from flowqmc.execution.parcels import SentOnce
from flowqmc.execution.runner import Runner, one_blas_thread

__all__ = ["Runner", "SentOnce", "Workers", "one_blas_thread", "running_on"]
