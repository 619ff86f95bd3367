"""Searches for a signal: one parameter with many narrow peaks, and amplitudes that are linear."""

import numpy as np

from benchmarks.generated import priors, quadrature, truth
from benchmarks.generated.draws import log_uniform, signs
from benchmarks.generated.model import Model

_PULSE_WIDTH = 1.5  # in samples
_PULSE_REACH = 13  # in samples, beyond which a pulse is below 1e-16


def period(rng, dim, rivals=None):
    """A sinusoid at uneven times, with an offset for each instrument.

    A rival is a second signal, about as strong, that the model of one sinusoid must choose from.
    """
    rivals = rng.integers(2) if rivals is None else rivals
    count, span = rng.integers(30, 80), log_uniform(rng, 50, 1000)
    times = np.sort(rng.uniform(-span / 2, span / 2, count)) + rng.uniform(-0.3, 0.3) * span
    offsets = np.eye(dim - 3)[rng.integers(dim - 3, size=count)]
    amplitude = log_uniform(rng, 6, 16) / np.sqrt(count / 2)
    periods = log_uniform(rng, 1.1, span / 3, 1 + rivals)
    waves = np.sin(2 * np.pi * (times[:, None] / periods + rng.random(1 + rivals)))
    y = rng.normal(amplitude * waves.sum(axis=1) + offsets @ rng.normal(size=dim - 3))
    return period_search(times, y, 1.0, offsets, (1.0, 10 * span), prior_sd=3.0)


def period_search(times, y, noise, offsets, period_range, prior_sd):
    """y ~ N(A sin(2πt/P) + B cos(2πt/P) + offsets·C, noise), in (P, A, B, C)."""
    constant = -len(y) * (np.log(noise) + truth.LOG_2PI / 2)
    prior = priors.Prior("LogUniform", period_range)

    def log_likelihood(z, xp):
        phases = 2 * np.pi * times / z[..., :1]
        fitted = z[..., 1:2] * xp.sin(phases) + z[..., 2:3] * xp.cos(phases)
        residuals = (y - fitted - z[..., 3:] @ offsets.T) / noise
        return constant - xp.sum(residuals**2, axis=-1) / 2

    def given(frequencies):
        phases = 2 * np.pi * np.outer(frequencies, times)
        fixed = np.broadcast_to(offsets.T, (len(frequencies), *offsets.T.shape))
        design = np.hstack([np.sin(phases)[:, None], np.cos(phases)[:, None], fixed]) / noise
        log_fits, *moments = truth.linear_posterior(
            design @ design.mT, design @ y / noise, 0.0, prior_sd
        )
        log_prior = -np.log(frequencies * np.log(period_range[1] / period_range[0]))
        return log_prior + log_fits + constant - y @ y / (2 * noise**2), *moments

    # Peaks are evenly wide in frequency.
    edges = np.linspace(1 / period_range[1], 1 / period_range[0], int(np.ptp(times)) + 2)
    frequencies, log_weights = quadrature.adaptive(lambda nodes: given(nodes)[0], edges)
    log_densities, *moments = given(frequencies)
    return Model(
        f"a period search over {np.ptp(times) / period_range[0]:.0f} cycles",
        log_likelihood,
        truth.normal_given(1 / frequencies, log_weights + log_densities, *moments),
        priors=[prior] + [priors.normal(0, prior_sd)] * (2 + offsets.shape[1]),
    )


def narrow_event(rng, dim, rivals=None):
    """The time of a pulse in white noise, and its amplitude in each of several channels.

    A rival is a second pulse, about as strong, that the model of one pulse must choose from.
    """
    rivals = rng.integers(2) if rivals is None else rivals
    window, strength = int(log_uniform(rng, 300, 5000)), log_uniform(rng, 6, 16)
    samples = np.arange(-_PULSE_REACH, window + _PULSE_REACH + 1)
    y = rng.normal(size=(len(samples), dim - 1))
    for time in rng.uniform(0, window, 1 + rivals):
        pulse = _pulse(samples - time, np)
        amplitudes = signs(rng, dim - 1) * rng.uniform(0.3, 1, dim - 1)
        signal = np.outer(pulse / np.linalg.norm(pulse), amplitudes / np.linalg.norm(amplitudes))
        # The noise along the signal is replaced, or one pulse would nearly always win outright.
        y += (strength + rng.normal(0, 1 / strength) - np.sum(y * signal)) * signal
    prior_sd = strength / 2

    def matched_filter(time, xp):
        """The pulse's energy, and its product with each channel, from the samples near it."""
        nearest = xp.clip(xp.round(time), 0, window).astype(int)
        near = nearest[..., None] + np.arange(-_PULSE_REACH, _PULSE_REACH + 1)
        pulse = _pulse(near - time[..., None], xp)
        data = xp.take(y, near + _PULSE_REACH, axis=0, mode="clip")
        return xp.sum(pulse**2, axis=-1), xp.einsum("...s,...sc->...c", pulse, data)

    def log_likelihood_ratio(z, xp):
        energy, products = matched_filter(z[..., 0], xp)
        return xp.sum(z[..., 1:] * (products - energy[..., None] * z[..., 1:] / 2), axis=-1)

    def given(times):
        energy, products = matched_filter(times, np)
        gram = energy[:, None, None] * np.eye(dim - 1)
        return truth.linear_posterior(gram, products, 0.0, prior_sd)

    edges = np.linspace(0, window, window // 4)
    times, log_weights = quadrature.adaptive(lambda nodes: given(nodes)[0], edges)
    log_fits, *moments = given(times)
    return Model(
        f"{1 + rivals} pulses of signal-to-noise {strength:.0f} in {window} samples",
        log_likelihood_ratio,
        truth.normal_given(times, log_weights + log_fits - np.log(window), *moments),
        priors=[priors.uniform(0, window)] + [priors.normal(0, prior_sd)] * (dim - 1),
    )


def _pulse(lag, xp):
    return xp.exp(-((lag / _PULSE_WIDTH) ** 2) / 2)
