"""Velocity fields: paths, networks, steppers and flow-matching training."""
