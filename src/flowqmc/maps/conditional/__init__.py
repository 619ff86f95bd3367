"""Maps for a model's local parameters given its global ones, computed from the density itself."""
