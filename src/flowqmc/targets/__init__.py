"""What is integrated: densities, priors, and the calls to the user's code."""
