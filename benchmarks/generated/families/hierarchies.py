"""Normal hierarchies: y ~ N(θ, s), θ ~ N(μ, τ). Everything else is normal given τ."""

from dataclasses import dataclass

import numpy as np

from benchmarks.generated import priors, quadrature, truth
from benchmarks.generated.draws import log_uniform
from benchmarks.generated.model import Model


def centred(rng, dim):
    hierarchy = Hierarchy.draw(rng, groups=dim - 2)
    return hierarchy.centred(in_logs=rng.random() < 0.5, rotates=rng.random() < 0.3)


def non_centred(rng, dim):
    return Hierarchy.draw(rng, groups=dim - 2).non_centred()


@dataclass(frozen=True)
class Hierarchy:
    y: np.ndarray
    s: np.ndarray
    tau_prior: priors.Prior
    mu_sd: float = 10.0

    @classmethod
    def draw(cls, rng, groups):
        """From groups that the data cannot tell apart to ones that they clearly do."""
        s = log_uniform(rng, 0.6, 1.6, groups)
        y = rng.normal(rng.normal(0, 4), np.hypot(log_uniform(rng, 0.2, 4), s))
        # With fewer groups, a Cauchy prior leaves τ² too heavy a tail.
        kind = "HalfCauchy" if groups >= 5 and rng.random() < 0.5 else "HalfNormal"
        return cls(y, s, priors.Prior(kind, (rng.uniform(1, 5),)))

    def non_centred(self):
        """In (τ, μ, η), with θ = μ + τ η."""

        def log_likelihood(z, xp):
            return _log_normals(self.y, z[..., 1:2] + z[..., :1] * z[..., 2:], self.s, xp)

        standard = [priors.normal(0, 1)] * len(self.y)
        chosen = [self.tau_prior, priors.normal(0, self.mu_sd), *standard]
        exact = truth.normal_given(*self._given_tau())
        return Model(f"non-centred, {self._summary}", log_likelihood, exact, priors=chosen)

    def centred(self, in_logs=False, rotates=False):
        """In (τ, μ, θ) with a bound on τ, or in (log τ, μ, θ)."""

        def log_density(z, xp):
            tau, mu, theta = xp.exp(z[..., :1]) if in_logs else z[..., :1], z[..., 1:2], z[..., 2:]
            log_prior = self._log_tau_prior(tau[..., 0], xp) + _log_normals(mu, 0, self.mu_sd, xp)
            levels = _log_normals(theta, mu, tau, xp) + _log_normals(self.y, theta, self.s, xp)
            return log_prior + levels + (z[..., 0] if in_logs else 0)

        tau, log_masses, means, covariances = self._given_tau()
        centring = tau[:, None, None] * np.eye(len(self.y) + 1)
        centring[:, :, 0] = 1
        exact = truth.normal_given(
            np.log(tau) if in_logs else tau,
            log_masses,
            np.einsum("nij,nj->ni", centring, means),
            centring @ covariances @ centring.mT,
        )
        bounds = np.array([(0, np.inf)] + [(-np.inf, np.inf)] * (len(self.y) + 1))
        description = f"centred{' in log τ' if in_logs else ''}, {self._summary}"
        return Model(description, log_density, exact, None, None if in_logs else bounds, rotates)

    @property
    def _summary(self):
        return f"{self.tau_prior.kind} scale, sd of y {self.y.std(ddof=1):.1f}"

    def _given_tau(self):
        """Nodes in τ, their log masses, and the means and covariances of (μ, η) at each."""
        tau, log_weights = quadrature.half_line(-30, 9, step=0.05)
        groups = len(self.y)
        design = tau[:, None, None] * np.eye(groups, groups + 1, 1)
        design[:, :, 0] = 1
        design /= self.s[:, None]
        log_fits, means, covariances = truth.linear_posterior(
            design.mT @ design, self.y / self.s @ design, 0.0, np.r_[self.mu_sd, np.ones(groups)]
        )
        log_fits += _log_normals(self.y, 0, self.s, np)
        return tau, log_weights + self._log_tau_prior(tau, np) + log_fits, means, covariances

    def _log_tau_prior(self, tau, xp):
        (scale,) = self.tau_prior.arguments
        if self.tau_prior.kind == "HalfCauchy":
            return np.log(2 / np.pi / scale) - xp.log1p((tau / scale) ** 2)
        return np.log(2 / np.pi) / 2 - np.log(scale) - (tau / scale) ** 2 / 2


def _log_normals(x, mean, sd, xp):
    return -xp.sum(((x - mean) / sd) ** 2 / 2 + xp.log(sd) + truth.LOG_2PI / 2, axis=-1)
