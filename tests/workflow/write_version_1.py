"""Writes the files in version_1/, which every later release must still read.

Run it with a release that writes version 1, such as commit cc7857a:

    PYTHONPATH=RELEASE/src python tests/workflow/write_version_1.py

Once a format is released, its files stay as they are, so this writes only those that are missing.
The functions that reach into that release's modules are not for the tests to call.
"""

import dataclasses
import json
import tempfile
import warnings
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import NamedTuple
from unittest import mock

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import safetensors.numpy
from scipy import special, stats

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


# The wider set, which holds every class of version 1. What the release made of each file is
# recorded beside it, as NAME.json.


class OwnField(eqx.Module):
    layer: eqx.nn.Linear

    def __init__(self, dim, key):
        self.layer = eqx.nn.Linear(dim + 1, dim, key=key)

    def __call__(self, t, x, context=None):
        shift = 0 if context is None else context.mean()
        return 0.2 * jnp.tanh(self.layer(jnp.append(x, t)) + shift)


def own_modules(seed):
    """The user's own field and embedding."""
    key = jax.random.key(seed)
    return [OwnField(2, key), eqx.nn.MLP(6, 3, 4, 1, jnp.tanh, key=key)]


class Problem(NamedTuple):
    """A target, and the exact integral of `f` times its density."""

    target: fq.Target
    f: Callable
    integral: float


def square(x):
    return x[0] ** 2


def two_modes(x):
    return np.logaddexp(-0.5 * np.sum((x - 5) ** 2), -0.5 * np.sum((x + 5) ** 2) - 1)


def skewed_banana(x):
    return x[0] - np.exp(x[0]) - 0.5 * (x[1] - 0.3 * x[0] ** 2) ** 2


def problem(name):
    """The problem of the result or the transport in one file."""
    root = np.sqrt(2 * np.pi)
    match name:
        case "result_dicts":
            priors = {"mu": stats.norm(0, 1), "rate": stats.gamma(3)}
            target = fq.Target.from_prior(priors, lambda p: -0.5 * p["mu"] ** 2)
            return Problem(target, lambda p: p["rate"], 3 / np.sqrt(2))
        case "result_plain":
            return Problem(fq.Target(bounds=[(0, 2), (1, 4)]), square, 8.0)
        case "result_modes":
            target = fq.Target(two_modes, names=["a", "b"])
            return Problem(target, square, 26 * root**2 * (1 + np.exp(-1)))
        case "result_curved":
            return Problem(fq.Target(skewed_banana, dim=2), lambda x: x[0], -np.euler_gamma * root)
        case "result_radial":
            target = fq.Target(stats.multivariate_t(np.zeros(3), df=7).logpdf, dim=3)
            return Problem(target, square, 7 / 5)
        case "result_periodic":
            target = fq.Target(lambda x: 4 * np.cos(x[0]), bounds=[(0, 2 * np.pi)], periodic=[0])
            return Problem(target, lambda x: np.cos(x[0]), 2 * np.pi * special.i1(4))
    return Problem(TARGET, square, root**2)


DIAGNOSTICS = (
    "reasons n replicates ess ess_share pareto_k output_pareto_k folded_share convergence_rate "
    "uncovered_mass invalid_points bounded_outputs history"
)
ESTIMATES = (
    "mean stderr integral integral_stderr log_evidence log_evidence_stderr replicate_means "
    "replicate_log_evidence reliable stop_reason n_evaluations seed"
)
HISTORY = "steps loss validation_loss best_step best_validation_loss"


def observed(value):
    """What a user can see of a saved object, as plain JSON."""
    seen = {"repr": repr(value).partition("\n\n")[0]}  # of a result, the table
    if isinstance(value, fq.Result):
        seen |= attributes(value, ESTIMATES) | {
            "diagnostics": attributes(value.diagnostics, DIAGNOSTICS),
            "error_interval": value.error_interval(),
            "quantile": value.quantile(0.3),
            "quantile_stderr": value.quantile_stderr(0.3),
            "sample": value.sample(2),
            "transport": observed(value.transport),
        }
    elif isinstance(value, fq.Transport):
        pushed = value.push(0, np.linspace(0.1, 0.8, 2 * value.dim).reshape(2, -1))
        seen |= attributes(pushed, "points log_factor")
    elif isinstance(value, fq.Flow):
        seen |= {
            "bounds": value.bounds,
            "history": attributes(value.history, HISTORY),
            "log_prob": value.log_prob(POINTS),
            "sample": value.sample(2),
        }
    else:
        with warnings.catch_warnings(record=True) as caught:
            warnings.simplefilter("always", fq.UnusualObservationWarning)
            usual, _ = (value.given(np.full(value.context_shape, x)) for x in (0.4, 1e6))
        unusual = [w for w in caught if w.category is fq.UnusualObservationWarning]
        seen |= {"dropped": value.dropped, "given": observed(usual), "warnings": len(unusual)}
    return json.loads(json.dumps(seen, default=lambda array: array.tolist()))


def attributes(value, names):
    return {name: getattr(value, name) for name in names.split()}


def write_results(write):
    def result(name, f=None, **options):
        write(name, lambda: fq.integrate(problem(name).target, f, n=32, replicates=8, **options))

    result("result_dicts", lambda p: {"pair": np.array([p["mu"], p["rate"]]), "one": 1.0}, seed=3)
    result("result_plain", square)
    result("result_modes")
    result("result_curved")
    result("result_radial")
    result("result_periodic")
    result("result_unreliable", lambda x: np.exp(x[0] ** 2))


def write_transports(write):
    from flowqmc.fields.networks import ResidualNetwork

    def transport(name, **choices):
        method = fq.Method(charts=1, flow=True, steps=2, training_steps=50, **choices)
        write(name, lambda: fq.fit_transport(TARGET, method=method))

    def residual(dim, key):  # what network="residual" builds, but narrow
        return ResidualNetwork(dim, key=key, width=4, blocks=1)

    write("transport_bare", lambda: fq.fit_transport(TARGET, method=fq.Method(curved=False)))
    transport("transport_ridge", tuning_steps=0)
    transport("transport_residual", network=residual, stepper="midpoint", tuning_steps=20)
    transport("transport_own", network=OwnField, tuning_steps=0)


def write_flows(write):
    from flowqmc.density import gaussian, gaussian_fit
    from flowqmc.fields.networks import ResidualNetwork

    rng, key = np.random.default_rng(0), jax.random.key(0)
    x = np.column_stack([rng.beta(2, 3, 200), rng.normal(size=200)])
    context = np.tile(x, 3) + 0.3 * rng.normal(size=(200, 6))
    context[0] = np.nan
    field, embedding = own_modules(0)

    def flow(name, network=None, choices=(), **options):
        sizes = {"width": 4, "blocks": 1} if network is None else {"network": network}
        method = fq.DensityMethod(steps=50, ode_steps=2, weight_decay=0.0, **sizes, **dict(choices))
        write(
            name, lambda: fq.fit_density(x, bounds=[(0, 1), (None, None)], method=method, **options)
        )

    def posterior_through(name, embedding_of):
        """With an embedding that the release tries unasked, but keeps only on larger problems."""

        def fit_table(fitter):
            plain = fitter.fit(gaussian_fit.ContextScaler.tabular(context[1:]), None, linear=True)
            scaler, regression = plain.gaussian.scaler, plain.gaussian.regression
            return fitter.fit(scaler, embedding_of(regression), linear=True)

        with mock.patch.object(gaussian_fit._Fitter, "fit_table", fit_table):
            flow(name, context=context)

    residual = partial(ResidualNetwork, 2, key=key, width=4, blocks=1)
    projection = fq.ProjectionEmbedding(context[1:], key=key, components=2, width=4, blocks=1)
    flow("flow_gated")
    flow("flow_residual", residual(), {"stepper": "midpoint", "validation_share": 0.0})
    flow("flow_own", field)
    flow("posterior_residual", residual(context_dim=6), context=context)
    flow("posterior_own", field, context=context, embedding=embedding)
    flow("posterior_projection", context=context.reshape(200, 2, 3), embedding=projection)
    posterior_through("posterior_bottleneck", gaussian.Bottleneck)
    posterior_through("posterior_predictions", lambda regression: gaussian.Predictions(2))


def write_by_command(path):
    """A conditional flow with the notes of `flowqmc fit`."""
    from flowqmc.cli.fit import fit

    rows = np.random.default_rng(0).normal(size=(200, 3)).cumsum(axis=1)
    tiny = partial(fq.DensityMethod, width=4, blocks=1, ode_steps=2, emulate=False)
    with tempfile.TemporaryDirectory() as folder, mock.patch.object(fq, "DensityMethod", tiny):
        table = Path(folder) / "table.csv"
        np.savetxt(table, rows, delimiter=",", header="age,height,mass", comments="")
        fit(table, path, given=["age"], steps=50)


def write_without_defaults(source, path):
    """`source` as if written before its classes gained the fields that have defaults."""
    from flowqmc.storage import classes, codec

    def stripped(node):
        if "class" in node:
            cls = classes.listed_class(node["class"])
            optional = [*getattr(cls, "_field_defaults", ())] + [
                field.name
                for field in getattr(cls, "__dataclass_fields__", {}).values()
                if {type(field.default), type(field.default_factory)} != {type(dataclasses.MISSING)}
            ]
            for name in optional:
                if name != "flow" or node["fields"][name] is None:
                    del node["fields"][name]
        return node

    arrays = safetensors.numpy.load_file(source)
    with safetensors.safe_open(source, "numpy") as file:
        document = json.loads(file.metadata()["flowqmc"], object_hook=stripped)
    document["sha256"] = codec.checksum(document["value"], arrays)
    safetensors.numpy.save_file(arrays, path, {"flowqmc": json.dumps(document)})


def write_missing():
    from flowqmc.density import gaussian
    from flowqmc.storage.format import VERSION

    assert VERSION == 1, "this flowqmc writes another format"
    if not (FOLDER / "outputs.json").exists():
        save(objects := fitted(), FOLDER)
        (FOLDER / "outputs.json").write_text(json.dumps(outputs(objects)) + "\n")
    if not (checkpoint := FOLDER / "run.checkpoint").exists():
        fq.integrate(TARGET, n=32, replicates=8, checkpoint=checkpoint)

    def record(name, write_to):
        if not (path := FOLDER / f"{name}.fq").exists():
            write_to(path)
            seen = observed(fq.load(path, modules=own_modules(1)))
            path.with_suffix(".json").write_text(json.dumps(seen) + "\n")

    with mock.patch.object(gaussian, "_WIDTH", 4):  # keeps the conditional flows small
        for write_all in write_results, write_transports, write_flows:
            write_all(lambda name, fit: record(name, lambda path: fit().save(path)))
        record("posterior_command", write_by_command)
    for name in "result_unreliable", "transport_ridge", "flow_gated":
        sparse = f"{name.partition('_')[0]}_sparse"
        record(sparse, partial(write_without_defaults, FOLDER / f"{name}.fq"))


if __name__ == "__main__":
    write_missing()
