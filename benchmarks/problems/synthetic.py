"""Problems of any size, on seeded data, for timing."""

import numpy as np


def trials(coefficients, rows):
    """The design matrix, with correlated columns, and the outcomes of a logistic regression."""
    rng = np.random.default_rng(0)
    design = rng.normal(size=(rows, coefficients)) + 0.5 * rng.normal(size=(rows, 1))
    log_odds = design @ rng.normal(size=coefficients) / np.sqrt(coefficients)
    return design, (rng.logistic(size=rows) < log_odds).astype(float)


def regression(coefficients, rows, dialect="jax"):
    """The posterior of that regression under standard normal priors, as a flowqmc target."""
    import flowqmc as fq

    design, outcomes = trials(coefficients, rows)
    if dialect == "numpyro":
        import numpyro
        import numpyro.distributions as dist

        def model():
            beta = numpyro.sample("beta", dist.Normal().expand([coefficients]))
            numpyro.sample("y", dist.Bernoulli(logits=design @ beta), obs=outcomes)

        return fq.Target.from_numpyro(model)
    if dialect == "jax":
        import jax.numpy as xp
    else:
        xp = np

    def log_density(beta):
        log_odds = xp.asarray(beta) @ design.T
        terms = outcomes * log_odds - xp.logaddexp(0, log_odds)
        return terms.sum(axis=-1) - (beta**2).sum(axis=-1) / 2

    return fq.Target(log_density, coefficients, vectorized=dialect == "numpy")


def spiral(rows):
    """Samples in four dimensions: a noisy helix, and a skewed coordinate that depends on it."""
    rng = np.random.default_rng(0)
    turn = rng.uniform(0, 3 * np.pi, rows)
    helix = np.column_stack([np.cos(turn), np.sin(turn), turn / 3])
    helix += 0.15 * rng.normal(size=helix.shape)
    return np.column_stack([helix, rng.gamma(2 + turn)])


def decays(rows):
    """Three parameters in the unit cube, and twelve counts from a decaying source for each row."""
    rng = np.random.default_rng(0)
    theta = rng.uniform(size=(rows, 3))
    amplitude, rate, background = theta.T[:, :, None]
    return theta, rng.poisson(80 * amplitude * np.exp(-rate * np.arange(12)) + 10 * background)
