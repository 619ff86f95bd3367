"""Find the parameters of a chirp buried in noise, in the manner of a gravitational-wave analysis.

    python examples/chirp.py [--simulations 60000] [--length 2048] [--plot chirp.png]

An embedding network compresses the series, and a flow learns the posterior from simulations alone.
The likelihood then corrects it by importance sampling, and both are checked against NUTS.
"""

import argparse
import itertools
import time

import jax
import jax.numpy as jnp
import numpy as np
import numpyro
import numpyro.distributions as dist
from matplotlib.figure import Figure
from scipy import spatial, stats

import flowqmc as fq

RANGES = {
    "amplitude": (0.4, 1.4),  # the noise has unit variance
    "merger_time": (0.74, 0.80),  # as a share of the series
    "cycles": (17.0, 23.0),  # in the unit of time before the merger
    "spin": (-0.5, 0.5),  # bends the sweep of the frequency
    "phase": (-1.5, 1.5),
    "ringdown": (0.02, 0.10),  # the decay time after the merger
}
PRIOR = {name: dist.Uniform(*pair) for name, pair in RANGES.items()}
TRUTH = dict(zip(RANGES, (0.9, 0.765, 20.5, 0.1, 0.4, 0.05), strict=True))
COLOURS = {"NUTS": "black", "learned": "tab:orange", "corrected": "tab:blue"}


def waveform(p, length, xp=np):
    """A sweep whose phase goes as the 5/8 power of the time to the merger, then dies away."""
    p = {name: xp.asarray(value)[..., None] for name, value in p.items()}
    until = p["merger_time"] - xp.linspace(0, 1, length, dtype=p["phase"].dtype)
    before = (xp.sqrt(until**2 + 1e-4) + until) / 2  # a smooth max(until, 0)
    after, softened = before - until, before + 0.02
    cycles = p["cycles"] * (softened**0.625 - 2.7 * after) + p["spin"] * softened**0.25
    envelope = p["amplitude"] * (0.02 / softened) ** 0.25 * xp.exp(-after / p["ringdown"])
    return envelope * xp.cos(p["phase"] - 2 * np.pi * cycles)


def learn_posterior(options):
    def signal(p):
        return waveform({name: np.float32(value) for name, value in p.items()}, options.length)

    def simulator(p, rng):
        clean = signal(p)
        return clean + rng.standard_normal(clean.shape, np.float32)

    _, clean = fq.simulate(PRIOR, signal, 2000, seed=1, vectorized=True)
    embedding = fq.ProjectionEmbedding(clean, key=jax.random.key(0), components=options.components)
    theta, x = fq.simulate(PRIOR, simulator, options.simulations, seed=0, vectorized=True)
    method = fq.DensityMethod(steps=options.steps, width=options.width)
    posterior = fq.fit_posterior(theta, x, prior=PRIOR, embedding=embedding, method=method)
    fresh = fq.simulate(PRIOR, simulator, 300, seed=2, vectorized=True)
    print(fq.check_calibration(posterior, *fresh, names=list(PRIOR)))
    return posterior


def run_nuts(log_likelihood, draws):
    """The reference. It starts at the truth, because side lobes of the likelihood trap chains."""

    def model():
        numpyro.factor("data", log_likelihood({n: numpyro.sample(n, d) for n, d in PRIOR.items()}))

    start = numpyro.infer.init_to_value(values=TRUTH)
    kernel = numpyro.infer.NUTS(model, dense_mass=True, init_strategy=start, target_accept_prob=0.9)
    mcmc = numpyro.infer.MCMC(kernel, num_warmup=1000, num_samples=draws, progress_bar=False)
    mcmc.run(jax.random.key(0))
    return as_table(mcmc.get_samples())


def as_table(draws):
    return np.column_stack([draws[name] for name in PRIOR])


def jensen_shannon(a, b):
    """The divergence of two samples of a scalar, in millinats, on 20 bins of equal pooled mass."""
    edges = np.quantile(np.concatenate([a, b]), np.linspace(0, 1, 21))
    return 1e3 * spatial.distance.jensenshannon(*(np.histogram(s, edges)[0] for s in (a, b))) ** 2


def half_mass_region(pairs):
    """A density estimate for draws (n, 2), and its level that encloses half of them."""
    density = stats.gaussian_kde(pairs[:1500].T)
    return density, np.median(density(pairs[-3000:].T))


def report(samples):
    reference = samples["NUTS"]
    others = {label: draws for label, draws in samples.items() if label != "NUTS"}
    print(f"\n{'Jensen-Shannon, mnat':<22}" + "".join(f"{name:>13}" for name in PRIOR))
    for label, draws in others.items():
        divergences = map(jensen_shannon, reference.T, draws.T)
        print(f"{label:<22}" + "".join(f"{value:13.2f}" for value in divergences))
    print("\nShare of the NUTS draws inside the 50% credible region, over all pairs of parameters")
    for label, draws in others.items():
        shares = []
        for pair in itertools.combinations(range(len(PRIOR)), 2):
            density, level = half_mass_region(draws[:, pair])
            shares.append(np.mean(density(reference[::5, pair].T) > level))
        print(f"{label:<22}mean {np.mean(shares):.3f}, from {min(shares):.3f} to {max(shares):.3f}")


def plot(samples, observed, path):
    names, figure = list(PRIOR), Figure(figsize=(9, 9))
    axes = figure.subplots(len(names), len(names), sharex="col")
    grids = np.linspace(*np.quantile(samples["NUTS"], [0.002, 0.998], axis=0), 40).T
    for (i, j), ax in np.ndenumerate(axes):
        ax.set_visible(j <= i)
        for label, draws in samples.items():
            if i == j:
                density = stats.gaussian_kde(draws[:, i])
                ax.plot(grids[i], density(grids[i]), color=COLOURS[label], label=label, lw=1)
            elif j < i:
                density, level = half_mass_region(draws[:, [j, i]])
                mesh = np.meshgrid(grids[j], grids[i])
                values = density(np.reshape(mesh, (2, -1))).reshape(mesh[0].shape)
                ax.contour(*mesh, values, [level], colors=COLOURS[label], linewidths=1)
        ax.set(xlabel=names[j], ylabel=names[i] if i else "")
        ax.tick_params(labelsize=7, left=i != j, labelleft=i != j)
        ax.label_outer()
    handles = axes[0, 0].get_legend_handles_labels()
    figure.legend(*handles, loc=(0.72, 0.52), title="50% credible regions", frameon=False)
    series = figure.add_axes((0.5, 0.78, 0.46, 0.17), title="The data and the signal in them")
    series.plot(observed, color="0.75", lw=0.3)
    series.plot(waveform(TRUTH, len(observed)), color="tab:red", lw=1)
    figure.subplots_adjust(0.08, 0.06, 0.98, 0.98, 0.08, 0.08)
    figure.savefig(path, dpi=80)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--simulations", type=int, default=60_000)
    parser.add_argument("--length", type=int, default=2048, help="samples in the series")
    parser.add_argument("--components", type=int, default=32, help="directions in the embedding")
    parser.add_argument("--steps", type=int, help="training steps; by default, to suit the data")
    parser.add_argument("--width", type=int, help="the width of the flow's network")
    parser.add_argument("--draws", type=int, default=10_000, help="draws of each method")
    parser.add_argument("--plot", default="chirp.png")
    options = parser.parse_args()

    signal = waveform(TRUTH, options.length)
    observed = signal + np.random.default_rng(0).standard_normal(options.length)
    print(f"Signal-to-noise ratio: {np.linalg.norm(signal):.1f}")

    def log_likelihood(p):
        """Relative to pure noise, so that the evidence is the Bayes factor for a signal."""
        signal = waveform(p, options.length, jnp)
        return signal @ (observed - signal / 2)

    flow = learn_posterior(options).given(observed)
    target = fq.Target.from_prior(PRIOR, log_likelihood)
    # The learned posterior is close enough that tuning a second flow would not pay.
    result = fq.integrate(target, transport=flow, n=2**12, method=fq.Method(flow=False))
    print(result)
    samples = {
        "NUTS": run_nuts(log_likelihood, options.draws),
        "learned": flow.sample(options.draws),
        "corrected": as_table(result.sample(options.draws, seed=0)),
    }
    report(samples)
    plot(samples, observed, options.plot)
    print(f"\nWrote {options.plot} after {time.process_time():.0f} s of CPU time")


if __name__ == "__main__":
    main()
