"""One timed entry of the race, in a process of its own so that no compiled code is inherited.

    python race_entrant.py flowqmc|sbi INPUT.npz OUTPUT.npz

It imports only the library under test, because sbi lives in an environment of its own.
"""

import sys
import time
from importlib import metadata

import numpy as np

DRAWS, DENSITIES = 10_000, 1000


def flowqmc_entry(data):
    from flowqmc import fit_posterior

    def train():
        return fit_posterior(
            data["theta"], data["x"], bounds=data["bounds"], seed=int(data["seed"])
        )

    return (
        train,
        lambda posterior, x: posterior.given(x).sample(DRAWS),
        lambda posterior, x, theta: posterior.given(x).log_prob(theta),
    )


def sbi_entry(data):
    import torch
    from sbi.inference import FMPE
    from sbi.utils import BoxUniform

    def tensor(array):
        return torch.as_tensor(array, dtype=torch.float32)

    torch.manual_seed(int(data["seed"]))
    prior = BoxUniform(*tensor(data["bounds"]).T)

    def train():
        inference = FMPE(prior, show_progress_bars=False)
        inference.append_simulations(tensor(data["theta"]), tensor(data["x"])).train()
        return inference.build_posterior()

    return (
        train,
        lambda posterior, x: posterior.sample((DRAWS,), tensor(x), show_progress_bars=False),
        # Its correction for mass outside the prior takes further draws; leaving it out favours sbi.
        lambda posterior, x, theta: posterior.log_prob(
            tensor(theta), tensor(x), norm_posterior=False
        ),
    )


def timed(function, *arguments):
    start = time.perf_counter()
    return function(*arguments), time.perf_counter() - start


def main(library, source, destination):
    data = dict(np.load(source))
    train, sample, log_prob = {"flowqmc": flowqmc_entry, "sbi": sbi_entry}[library](data)
    posterior, training = timed(train)
    draws, sampling = zip(*(timed(sample, posterior, x) for x in data["observations"]), strict=True)
    pairs = zip(data["observations"], data["references"][:, :DENSITIES], strict=True)
    densities = [timed(log_prob, posterior, x, theta)[1] for x, theta in pairs]
    np.savez(
        destination,
        draws=np.stack(draws),
        train=training,
        sample=sampling,
        log_prob=densities,
        version=metadata.version(library),
    )


if __name__ == "__main__":
    main(*sys.argv[1:])
