"""Writes the files in version_1/, which every later release must still read.

    python tests/workflow/write_version_1.py

Once a format is released, its files stay as they are; a new format gets a folder of its own.
"""

import json
from pathlib import Path

import jax.numpy as jnp
import numpy as np

import flowqmc as fq

FOLDER = Path(__file__).parent / "version_1"
POINTS = np.array([[0.2, -0.3], [0.7, 1.1]])
TARGET = fq.Target(lambda x: -0.5 * x[0] ** 2 - 0.5 * (x[1] - jnp.sin(x[0])) ** 2, dim=2)


def fitted():
    """One small object of each kind. The result holds a transport with a flow."""
    rng = np.random.default_rng(0)
    x = np.column_stack([rng.beta(2, 3, 300), rng.normal(size=300)])
    tiny = fq.DensityMethod(width=4, blocks=1, steps=50, ode_steps=2, weight_decay=0.0)
    method = fq.Method(charts=1, flow=True, steps=2, training_steps=50, tuning_steps=50)
    posterior = fq.fit_posterior(
        x, x.sum(axis=1) + rng.normal(size=300), bounds=[(0, 1), (None, None)], method=tiny
    )
    return {
        "result": fq.integrate(TARGET, n=64, replicates=8, method=method),
        "posterior": posterior,
        "flow": posterior.given(0.5),
    }


def outputs(objects):
    """Numbers that depend on every part of the objects, and on no point set."""
    result, flow = objects["result"], objects["flow"]
    pushed = result.transport.push(0, np.array([[0.2, 0.9], [0.6, 0.4]]))
    values = {
        "log_evidence": [result.log_evidence, result.log_evidence_stderr],
        "mean": [result.mean, result.stderr, result.quantile(0.3)],
        "transport": [*pushed.points.T, pushed.log_factor],
        "flow": flow.log_prob(POINTS),
        "posterior": objects["posterior"].given(1.0).log_prob(POINTS),
    }
    return {name: np.asarray(value).tolist() for name, value in values.items()}


def load(folder):
    return {name: fq.load(folder / f"{name}.fq") for name in ("result", "posterior", "flow")}


def save(objects, folder):
    for name, value in objects.items():
        value.save(folder / f"{name}.fq")


if __name__ == "__main__":
    objects = fitted()
    save(objects, FOLDER)
    (FOLDER / "outputs.json").write_text(json.dumps(outputs(objects)) + "\n")
