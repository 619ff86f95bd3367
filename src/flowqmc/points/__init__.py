"""Randomized point sets in the unit cube: any index range of any replicate, in NumPy."""

from flowqmc.points.cube import PointSet, cube_points, max_dimension
from flowqmc.points.sequence import MAX_POINTS

__all__ = ["MAX_POINTS", "PointSet", "cube_points", "max_dimension"]
