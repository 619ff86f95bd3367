"""Invertible maps that need no training: bases, supports and triangular whitening."""
