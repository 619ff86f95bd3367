"""Probability paths and training objectives, compared on scikit-learn's 8 × 8 digits.

    python -m benchmarks.digits [--steps 2700] [--pictures docs/images]

Pixels take the values 0 to 16 and are dequantised with uniform noise, so minus the mean log density
bounds the bits that a pixel takes. A uniform model needs log₂ 17 = 4.09 bits.
"""

import argparse
import json
import time
from pathlib import Path

import numpy as np
from matplotlib.figure import Figure
from scipy import linalg
from sklearn.datasets import load_digits
from sklearn.neural_network import MLPClassifier

import flowqmc as fq
from benchmarks.harness import IMAGES, RESULTS, markdown

BOUNDS = [(0, 17)] * 64
TEST_IMAGES = 256
EVALUATIONS = (4, 8, 16, 32, 64)
SHARED = {
    "width": 128,
    "blocks": 2,
    "time_power": 0.0,
    "weight_decay": 0.1,
    "batch_size": 128,
    "decorrelate": False,
}
METHODS = {
    "optimal transport": {"path": "straight"},
    "diffusion": {"path": "diffusion"},
    "variance preserving": {"path": "variance_preserving"},
    "maximum likelihood": {"objective": "likelihood"},
}
# A step of maximum likelihood takes many passes through the network, so it is given fewer.
LIKELIHOOD_STEP_COST = 8


def load():
    rng = np.random.default_rng(0)
    images, labels = load_digits(return_X_y=True)
    order = rng.permutation(len(images))
    images = images[order] + rng.random(images.shape)
    return images[TEST_IMAGES:], labels[order][TEST_IMAGES:], images[:TEST_IMAGES]


def frechet_distance_to(test, train, labels):
    """Fréchet distance in the hidden layer of a digit classifier, which stands in for Inception."""
    classifier = MLPClassifier((32,), max_iter=1000, tol=1e-3, random_state=0).fit(
        train / 17, labels
    )

    def moments(images):
        hidden = np.maximum(images / 17 @ classifier.coefs_[0] + classifier.intercepts_[0], 0)
        return hidden.mean(axis=0), np.cov(hidden.T) + 1e-9 * np.eye(hidden.shape[1])

    mean, covariance = moments(test)

    def distance(images):
        other_mean, other = moments(images)
        overlap = np.sqrt(linalg.eigvals(covariance @ other).real.clip(0)).sum()
        return float(np.sum((mean - other_mean) ** 2) + np.trace(covariance + other) - 2 * overlap)

    return distance


def bits(log_probs):
    return float(-np.mean(log_probs) / 64 / np.log(2))


def evaluate(choice, steps, train, test, distance):
    """Fit at three lengths, after a fit of one step that compiles the code."""
    steps //= LIKELIHOOD_STEP_COST if "objective" in choice else 1
    curve = []
    for length in 1, steps // 9, steps // 3, steps:
        method = fq.DensityMethod(steps=length, ode_steps=12, **SHARED, **choice)
        start = time.process_time()
        flow = fq.fit_density(train, bounds=BOUNDS, method=method)
        seconds = time.process_time() - start
        curve.append((length, seconds, distance(flow.sample(2048))))
    exact = flow.with_steps(64).sample(256)
    errors = [
        np.mean((flow.with_steps(n // 2, "midpoint").sample(256) - exact) ** 2) ** 0.5
        for n in EVALUATIONS
    ]
    return flow, {
        "bits": bits(flow.log_prob(test)),
        "bits_by_hutchinson": bits(flow.continuous_log_prob(test, tolerance=1e-4, probes=2)),
        "curve": curve[1:],
        "sampling_errors": errors,
    }


def shrink(images):
    return images.reshape(-1, 4, 2, 4, 2).mean(axis=(2, 4))


def super_resolve(steps, train, test):
    """Restore 8 × 8 images from noisy 4 × 4 ones. Without noise the law would have no density."""
    rng = np.random.default_rng(1)
    small_train, small_test = (rng.normal(shrink(images), 0.5) for images in (train, test))
    method = fq.DensityMethod(steps=steps, **SHARED)
    model = fq.fit_density(train, context=small_train, bounds=BOUNDS, method=method)
    draws = np.stack([model.given(small, warn=False).sample(16) for small in small_test])
    blocks = np.kron(small_test, np.ones((2, 2))).reshape(-1, 64)
    guesses = {"enlarged input": blocks, "one draw": draws[:, 0], "mean of 16 draws": draws.mean(1)}
    psnr = {k: float(10 * np.log10(17**2 / np.mean((v - test) ** 2))) for k, v in guesses.items()}
    rows = {"input": blocks, "draw 1": draws[:, 0], "draw 2": draws[:, 1], "truth": test}
    return psnr, {label: images[:16] for label, images in rows.items()}


def write_grid(rows, path):
    """One labelled strip of images for each entry of `rows`."""
    figure = Figure(figsize=(8, 0.45 * len(rows)), layout="constrained")
    for ax, (label, images) in zip(figure.subplots(len(rows)), rows.items(), strict=True):
        framed = np.pad(np.reshape(images, (-1, 8, 8)), [(0, 0), (0, 0), (0, 1)])
        ax.imshow(np.hstack(framed), cmap="gray_r", vmin=0, vmax=17)
        ax.text(-2, 3.5, label, ha="right", va="center", fontsize=9)
        ax.set_axis_off()
    figure.savefig(path, dpi=90, bbox_inches="tight")


def write_curves(flows, results, path):
    figure = Figure(figsize=(11, 3.2), layout="constrained")
    losses, quality, errors = figure.subplots(1, 3)
    for name, flow in flows.items():
        history = flow.history
        losses.plot(history.steps, history.validation_loss / history.validation_loss[0])
        quality.semilogx(*np.transpose(results[name]["curve"])[1:], "o-")
        errors.loglog(EVALUATIONS, results[name]["sampling_errors"], "o-", label=name)
    losses.set(xlabel="optimiser steps", ylabel="validation loss, relative to its first")
    losses.set_ylim(top=1.05)  # an overfitted run would flatten the others
    quality.set(xlabel="CPU seconds of training", ylabel="Fréchet distance")
    quality.xaxis.set_major_formatter("{x:g}")
    errors.set(xlabel="function evaluations (midpoint)", ylabel="RMS pixel error of a sample")
    errors.set_xticks(EVALUATIONS, map(str, EVALUATIONS))
    errors.minorticks_off()
    figure.legend(loc="outside upper center", ncols=4, frameon=False)
    figure.savefig(path, dpi=80)


def path_strip(flow):
    """The paths of three samples, each at t = 0, 0.25, 0.5, 0.75 and 1, with a gap after it."""
    times, states = flow.with_steps(64).trajectories(3, seed=1)
    frames = states[np.abs(times - np.linspace(0, 1, 5)[:, None]).argmin(axis=1)]
    return np.pad(frames, [(0, 1), (0, 0), (0, 0)]).swapaxes(0, 1).reshape(-1, 64)[:-1]


def table(results):
    rows = []
    for name in METHODS:
        result = results[name]
        steps, seconds, distance = result["curve"][-1]
        figures = {
            "Bits/dim": result["bits"],
            "By Hutchinson": result["bits_by_hutchinson"],
            "Fréchet distance": distance,
            "Pixel error at 8 evaluations": result["sampling_errors"][1],
        }
        cells = {heading: f"{value:.3f}" for heading, value in figures.items()}
        rows.append({"": name, "Steps": steps, "CPU s": round(seconds)} | cells)
    return markdown(rows)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--steps", type=int, default=2700)
    parser.add_argument("--pictures", type=Path, default=IMAGES)
    parser.add_argument("--results", type=Path, default=RESULTS / "digits.json")
    options = parser.parse_args()
    options.pictures.mkdir(parents=True, exist_ok=True)
    train, labels, test = load()
    distance = frechet_distance_to(test, train, labels)
    flows, results = {}, {"frechet_of_training_images": distance(train)}
    for name, choice in METHODS.items():
        flows[name], results[name] = evaluate(choice, options.steps, train, test, distance)
        print(name, results[name], flush=True)
    results["psnr"], restored = super_resolve(options.steps, train, test)
    options.results.write_text(json.dumps(results) + "\n")

    samples = {name: flow.sample(16, seed=1) for name, flow in flows.items()}
    write_grid({"data": test[:16], **samples}, options.pictures / "digits-samples.png")
    strips = {name: path_strip(flow) for name, flow in flows.items()}
    write_grid(strips, options.pictures / "digits-paths.png")
    write_grid(restored, options.pictures / "digits-super-resolution.png")
    write_curves(flows, results, options.pictures / "digits-curves.png")
    print(table(results))
    print(f"Fréchet distance of the training images: {results['frechet_of_training_images']:.3f}")
    print("Super-resolution, PSNR in dB:", {k: round(v, 1) for k, v in results["psnr"].items()})


if __name__ == "__main__":
    main()
