"""Simulation-based inference: simulating, learning posteriors, and checking them."""
