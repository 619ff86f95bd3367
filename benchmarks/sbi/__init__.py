"""Posterior estimation on the ten tasks of the sbibm benchmark (Lueckmann et al., 2021)."""
