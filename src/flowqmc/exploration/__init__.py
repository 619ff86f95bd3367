"""Finding where the mass of a density is."""
