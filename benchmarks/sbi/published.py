"""Published mean C2ST at 10³, 10⁴ and 10⁵ simulations."""

BUDGETS = (1000, 10_000, 100_000)

# Wildberger et al. (2023), tuned for each task, on their own observations. Read off their
# Figure 4, to about 0.003.
FMPE = {
    "gaussian_linear": (0.562, 0.535, 0.503),
    "gaussian_linear_uniform": (0.629, 0.611, 0.547),
    "gaussian_mixture": (0.746, 0.688, 0.539),
    "two_moons": (0.866, 0.613, 0.529),
    "slcp": (0.978, 0.938, 0.719),
    "slcp_distractors": (0.965, 0.937, 0.735),
    "bernoulli_glm": (0.818, 0.666, 0.533),
    "bernoulli_glm_raw": (0.959, 0.599, 0.531),
    "sir": (0.929, 0.701, 0.606),
    "lotka_volterra": (0.999, 0.995, 0.943),
}

# One-round NPE with a spline flow, on observations 1 to 5: github.com/sbi-benchmark/results.
NPE = {
    "gaussian_linear": (0.700, 0.549, 0.506),
    "gaussian_linear_uniform": (0.702, 0.554, 0.509),
    "gaussian_mixture": (0.722, 0.629, 0.551),
    "two_moons": (0.697, 0.604, 0.526),
    "slcp": (0.976, 0.889, 0.838),
    "slcp_distractors": (0.983, 0.973, 0.873),
    "bernoulli_glm": (0.864, 0.681, 0.566),
    "bernoulli_glm_raw": (0.906, 0.770, 0.619),
    "sir": (0.884, 0.737, 0.571),
    "lotka_volterra": (1.000, 0.997, 0.977),
}
