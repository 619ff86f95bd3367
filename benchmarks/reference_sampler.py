"""Reference moments and evidence from a plain Student-t importance sampler.

    python -m benchmarks.reference_sampler --data FOLDER

posteriordb's own references resolve only 0.01 sd and have no evidence. This sampler imports nothing
from flowqmc: it has its own constraining transforms, a proposal fitted by Laplace's method and then
by weighted moments, and SciPy's scrambled Sobol' points. Only the models are common to both.
"""

import argparse
import dataclasses
import json
import time
from concurrent.futures import ThreadPoolExecutor
from functools import cached_property, partial
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
from numpyro.distributions import constraints
from scipy import optimize, special

from benchmarks.problems import posteriordb

# No single Student's t covers a funnel. The centred form has the same answers as the other.
NAMES = tuple(n for n in posteriordb.NAMES if n not in ("motorcycle_gp", "eight_schools_centred"))
RESULTS = Path(__file__).with_name("results") / "reference_sampler.json"

REPLICATES = 32
BATCH = 1024
MIN_POINTS = 2**14  # in each replicate


def constrain(prior, y):
    """Map free coordinates to the prior's support; return the value and the log Jacobian."""
    support = getattr(prior.support, "base_constraint", prior.support)
    if support == constraints.simplex:
        log_x = jax.nn.log_softmax(jnp.append(y, 0.0))
        return jnp.exp(log_x), jnp.sum(log_x)
    if support == constraints.positive_ordered_vector:
        return jnp.cumsum(jnp.exp(y)), jnp.sum(y)
    y = y.reshape(prior.shape())
    if hasattr(support, "upper_bound"):
        width = support.upper_bound - support.lower_bound
        log_slopes = jnp.log(width) + jax.nn.log_sigmoid(y) + jax.nn.log_sigmoid(-y)
        return support.lower_bound + width * jax.nn.sigmoid(y), jnp.sum(log_slopes)
    if hasattr(support, "lower_bound"):
        return support.lower_bound + jnp.exp(y), jnp.sum(y)
    return y, 0.0


def unconstrained(posterior):
    """Return the dimension, and a function of a free vector: log density and labelled outputs."""
    priors = posterior.model.priors
    sizes = [int(np.prod(p.shape())) - (p.support == constraints.simplex) for p in priors.values()]
    names = list(dict.fromkeys(label.partition("[")[0] for label in posterior.reference.labels))

    def evaluate(y):
        pieces = zip(priors.values(), jnp.split(y, np.cumsum(sizes[:-1])), strict=True)
        values, log_jacobians = zip(*(constrain(*piece) for piece in pieces), strict=True)
        log_density, outputs = posterior.model.evaluate(dict(zip(priors, values, strict=True)))
        return log_density + sum(log_jacobians), jnp.hstack([outputs[name] for name in names])

    return sum(sizes), evaluate


@dataclasses.dataclass(frozen=True)
class Proposal:
    """A multivariate Student's t, drawn from points with one more coordinate than it has."""

    centre: np.ndarray
    shape: np.ndarray

    def draw(self, engine):
        """Return the engine's next batch as draws, with their log density."""
        dim = len(self.centre)
        dof = max(4, dim // 2)  # heavy tails waste more draws the more dimensions there are
        u = engine.random(BATCH) + 2.0 ** -(engine.bits + 1)  # never exactly 0
        z = special.ndtri(u[:, 1:]) * np.sqrt(dof / special.chdtri(dof, u[:, :1]))
        log_q = -(dof + dim) / 2 * np.log1p(np.einsum("ij,ij->i", z, z) / dof)
        log_q += special.gammaln((dof + dim) / 2) - special.gammaln(dof / 2)
        log_volume = dim / 2 * np.log(dof * np.pi) + np.log(np.diag(self.factor)).sum()
        return self.centre + z @ self.factor.T, log_q - log_volume

    @cached_property
    def factor(self):
        return np.linalg.cholesky(self.shape)


def sobol(dim, rng):
    from scipy.stats import qmc  # slow to import, and NUTS uses this module's other parts

    return qmc.Sobol(dim, rng=rng)


def highest_mode(evaluate, dim, rng, starts):
    """Return the best of several BFGS runs from random points, and the loss with its gradient."""
    loss = jax.jit(jax.value_and_grad(lambda y: -evaluate(y)[0]))
    with np.errstate(all="ignore"):  # line searches stray to where the density is zero
        runs = [
            optimize.minimize(loss, start, jac=True, method="BFGS")
            for start in rng.uniform(-2, 2, (starts, dim))
        ]
    return min((run for run in runs if np.isfinite(run.fun)), key=lambda run: run.fun), loss


def laplace(evaluate, dim, rng, starts):
    """Return a proposal at the highest mode found, and the log density there."""
    best, loss = highest_mode(evaluate, dim, rng, starts)
    hessian = jax.jit(jax.jacfwd(lambda y: loss(y)[1]))(best.x)
    return Proposal(best.x, np.linalg.inv(hessian)), float(-best.fun)


def weighted_batch(evaluate_batch, proposal, engine, log_scale):
    """Return draws, their weights in units of exp(`log_scale`), and their outputs."""
    y, log_q = proposal.draw(engine)
    log_p, outputs = map(np.asarray, evaluate_batch(y))
    weights = np.exp(log_p - log_q - log_scale)
    if np.isnan(weights).any():
        raise FloatingPointError(f"The log density is NaN at {y[np.isnan(weights)][0]}.")
    return y, weights, np.where(weights[:, None] > 0, outputs, 0.0)


def match_moments(evaluate_batch, proposal, log_scale, rng, batches, rounds=4):
    """Move the proposal to the posterior's mean and covariance."""
    for _ in range(rounds):
        engine = sobol(len(proposal.centre) + 1, rng)
        draws = [
            weighted_batch(evaluate_batch, proposal, engine, log_scale) for _ in range(batches)
        ]
        y, weights, _ = (np.concatenate(part) for part in zip(*draws, strict=True))
        proposal = Proposal(np.average(y, axis=0, weights=weights), np.cov(y.T, aweights=weights))
    return proposal


def summarise(sums, points):
    """Turn each replicate's sums of w, w f and w f² into estimates and their standard errors."""
    mass, first, second = sums / points

    def stderr(residuals):
        return residuals.std(axis=0, ddof=1) / np.sqrt(REPLICATES) / mass.mean()

    mean = first.mean(axis=0) / mass.mean()
    spread = second - 2 * mean * first + mean**2 * mass
    variance = spread.mean(axis=0) / mass.mean()
    return {
        "log_evidence": np.log(mass.mean()),
        "log_evidence_stderr": stderr(mass[:, 0]),
        "mean": mean,
        "mean_stderr": stderr(first - mean * mass),
        "sd": np.sqrt(variance),
        "sd_stderr": stderr(spread - variance * mass) / (2 * np.sqrt(variance)),
    }


def doublings(posterior, rng, points=MIN_POINTS, starts=32, fitting_batches=32, threads=1):
    """Fit a proposal, then yield the points per replicate and their summary as they double."""
    dim, evaluate = unconstrained(posterior)
    evaluate_batch = jax.jit(jax.vmap(evaluate))
    proposal, log_scale = laplace(evaluate, dim, rng, starts)
    proposal = match_moments(evaluate_batch, proposal, log_scale, rng, fitting_batches)

    engines = [sobol(dim + 1, child) for child in rng.spawn(REPLICATES)]
    sums = np.zeros((3, REPLICATES, len(posterior.reference.labels)))

    def extend(points, r):
        with jax.enable_x64(True):  # a thread does not inherit it
            while engines[r].num_generated < points:
                _, weights, outputs = weighted_batch(
                    evaluate_batch, proposal, engines[r], log_scale
                )
                sums[:, r] += [weights @ outputs**power for power in range(3)]

    while True:
        with ThreadPoolExecutor(threads) as pool:
            list(pool.map(partial(extend, points), range(REPLICATES)))
        summary = summarise(sums, points)
        summary["log_evidence"] += log_scale
        yield points, summary
        points *= 2


def estimate(posterior, tolerance, max_points, seed):
    """Double the points until every mean is known to `tolerance` of its sd, and log Z as well."""
    for points, summary in doublings(posterior, np.random.default_rng(seed)):
        error = max(*(summary["mean_stderr"] / summary["sd"]), summary["log_evidence_stderr"])
        if error <= tolerance or 2 * points * REPLICATES > max_points:
            break

    reference = posterior.reference
    z = (summary["mean"] - reference.mean) / np.hypot(summary["mean_stderr"], reference.mcse)
    return {
        "evaluations": points * REPLICATES,
        "worst_error": float(error),
        "worst_z_against_posteriordb": float(np.abs(z).max()),
        "worst_sd_ratio_against_posteriordb": float(
            np.exp(np.abs(np.log(summary["sd"] / reference.sd)).max())
        ),
        "has_evidence": posterior.model.has_evidence,
        "labels": reference.labels,
    } | {key: value.tolist() for key, value in summary.items()}


def main():
    parser = argparse.ArgumentParser(description="Run the reference importance sampler.")
    parser.add_argument("--data", type=Path, required=True, help="folder of posteriordb files")
    parser.add_argument("--output", type=Path, default=RESULTS)
    parser.add_argument("--names", nargs="+", choices=NAMES, default=NAMES)
    parser.add_argument("--tolerance", type=float, default=3e-4, help="as a share of each sd")
    parser.add_argument("--max-points", type=int, default=2**24)
    parser.add_argument("--seed", type=int, default=0)
    args = parser.parse_args()

    report = {"tolerance": args.tolerance, "seed": args.seed, "posteriors": {}}
    for name in args.names:
        started = time.perf_counter()
        with jax.enable_x64(True):
            posterior = posteriordb.load(name, args.data)
            row = estimate(posterior, args.tolerance, args.max_points, args.seed)
        print(
            f"{name:15} {row['evaluations']:>10,} points {time.perf_counter() - started:4.0f} s  "
            f"error {row['worst_error']:.1e}  |z| {row['worst_z_against_posteriordb']:.1f}  "
            f"log Z {row['log_evidence']:.5f} ± {row['log_evidence_stderr']:.0e}",
            flush=True,
        )
        report["posteriors"][name] = row
        args.output.write_text(json.dumps(report, indent=2) + "\n", encoding="utf-8")


if __name__ == "__main__":
    main()
