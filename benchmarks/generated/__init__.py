"""Random targets with exact answers. Only `Problem.target` needs JAX or flowqmc."""

from benchmarks.generated.families import FAMILIES
from benchmarks.generated.multilevel import MULTILEVEL_FAMILIES
from benchmarks.generated.problem import Problem, generate

__all__ = ["FAMILIES", "MULTILEVEL_FAMILIES", "Problem", "generate"]
