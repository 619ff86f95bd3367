"""How often flowqmc and nautilus lose a mode, on 30 random multimodal NumPy likelihoods.

    python -m benchmarks.lost_modes
    PEERS/bin/python -m benchmarks.lost_modes --columns nautilus

flowqmc runs to tol=1e-2, and nautilus at its defaults on one thread; peers/requirements.txt has its
version. A mode is lost if it holds at least 2% of the mass, and gets under a fifth of that share in
the weighted sample. "Unflagged" counts the runs that lost one and gave no warning: nautilus has no
verdict, so its only warnings are to reach the cap on calls, or to stall. Its runs take from half a
minute to a quarter of an hour each; stored runs are skipped, and processes can share the rest.
"""

import signal

import numpy as np
from scipy import special

from benchmarks.generated.multimodal import KINDS, NOTABLE_SHARE, generate_multimodal
from benchmarks.harness import median, timed, versions
from benchmarks.resumable import ResumableStudy

TOLERANCE = 1e-2
LOST_BELOW = 0.2  # of the exact share
MAX_CALLS = 500_000  # for nautilus, which has no limit of its own
STALLED_SECONDS = 300  # of CPU without a call: nautilus can draw from an empty shell for ever


def run_flowqmc(problem, seed):
    """Weighted points by name, their log weights, log Z, and a record of the run."""
    from benchmarks import outcome

    result, record = outcome.integrate(problem.target(), tol=TOLERANCE, seed=seed)
    return result.points, result.log_weights, result.log_evidence, record


def run_nautilus(problem, seed):
    import nautilus
    from threadpoolctl import threadpool_limits

    prior = nautilus.Prior()
    for name, own in problem.priors.items():
        prior.add_parameter(name, own.in_scipy())

    def log_likelihood(points):
        signal.setitimer(signal.ITIMER_PROF, STALLED_SECONDS)
        return problem.in_numpy(points)

    def stop_reason():
        signal.signal(signal.SIGPROF, _raise_timeout)
        try:
            return "finished" if sampler.run(n_like_max=MAX_CALLS) else "max_evaluations"
        except TimeoutError:
            return "stalled"
        finally:
            signal.setitimer(signal.ITIMER_PROF, 0)

    sampler = nautilus.Sampler(prior, log_likelihood, vectorized=True, seed=seed)
    with threadpool_limits(1):
        reason, seconds = timed(stop_reason)
    points, log_weights, _ = sampler.posterior(return_as_dict=True)
    record = {
        "stop_reason": reason,
        "reliable": reason == "finished",
        "evaluations": int(sampler.n_like),
        "seconds": round(seconds, 1),
        "versions": versions(["nautilus-sampler", "scikit-learn"]),
    }
    return points, log_weights, sampler.log_z, record


def _raise_timeout(*_):
    raise TimeoutError


SAMPLERS = {"flowqmc": run_flowqmc, "nautilus": run_nautilus}


def measure(kind, sampler, seed, options):
    problem, modes = generate_multimodal(kind, seed)
    points, log_weights, log_evidence, record = SAMPLERS[sampler](problem, seed)
    z = problem.placement.natural(np.column_stack([points[name] for name in problem.priors]))
    found = special.softmax(log_weights) @ modes.membership(z)
    notable = modes.shares >= NOTABLE_SHARE
    return record | {
        "dim": problem.dim,
        "modes": int(notable.sum()),
        "lost": int(np.sum(notable & (found < LOST_BELOW * modes.shares))),
        "log_evidence_error": round(float(log_evidence - problem.log_evidence), 4),
        "exact_shares": modes.shares[notable].round(3).tolist(),
        "found_shares": found[notable].round(3).tolist(),
    }


def summary(runs):
    errors = np.abs([run["log_evidence_error"] for run in runs])
    return {
        "runs": len(runs),
        "runs that lost a mode": sum(run["lost"] > 0 for run in runs),
        "unflagged": sum(run["lost"] > 0 and run["reliable"] for run in runs),
        "modes lost": f"{sum(run['lost'] for run in runs)} of {sum(run['modes'] for run in runs)}",
        "median error of log Z": float(np.median(errors)),
        "worst": float(errors.max()),
        "evaluations": int(median(runs, "evaluations")),
    }


def tabulate(records):
    for name, kinds in ({kind: [kind] for kind in KINDS} | {"all": KINDS}).items():
        for sampler in SAMPLERS:
            if runs := [run for kind in kinds for run in records.of(kind, sampler)]:
                yield {"problems": name, "sampler": sampler} | summary(runs)


if __name__ == "__main__":
    ResumableStudy(
        name="lost_modes",
        description=__doc__,
        problems=tuple(KINDS),
        columns=tuple(SAMPLERS),
        seeds=range(6),
        add_options=lambda parser: parser.set_defaults(columns=["flowqmc"]),
        measure=measure,
        tabulate=tabulate,
    ).main()
