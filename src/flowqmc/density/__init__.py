"""Density and posterior estimation: normalised flows fitted to samples or simulations."""
