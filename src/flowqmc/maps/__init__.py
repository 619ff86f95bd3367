"""Maps from the unit cube: supports, bases, triangular maps, flows, and mixtures of them."""
