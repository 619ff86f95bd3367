"""Integrands with closed forms. The peers run them too, so they need only NumPy and SciPy."""

from dataclasses import dataclass

import numpy as np
from scipy import special


@dataclass(frozen=True)
class AsianOption:
    """A call on the geometric mean of a Black–Scholes price at equally spaced dates in one year."""

    dates: int = 16
    spot: float = 100.0
    strike: float = 100.0
    rate: float = 0.05
    volatility: float = 0.2
    principal: bool = False  # build the path from its principal components, as QMC experts do

    def payoff(self, normals, xp=np):
        """The discounted payoff, from the standard normals that drive the path."""
        centre, loadings = self._log_average()
        average = xp.exp(centre + normals @ loadings)
        return np.exp(-self.rate) * xp.maximum(average - self.strike, 0.0)

    @property
    def price(self):
        centre, loadings = self._log_average()
        sd = np.linalg.norm(loadings)
        moneyness = (centre - np.log(self.strike)) / sd
        gain = np.exp(centre + sd**2 / 2) * special.ndtr(moneyness + sd)
        return np.exp(-self.rate) * (gain - self.strike * special.ndtr(moneyness))

    def _log_average(self):
        """The log of the geometric mean is centre + loadings · normals."""
        times = np.arange(1, self.dates + 1) / self.dates
        centre = np.log(self.spot) + (self.rate - self.volatility**2 / 2) * times.mean()
        covariance = np.minimum.outer(times, times)
        if self.principal:
            variances, directions = np.linalg.eigh(covariance)
            factor = (directions * np.sqrt(variances))[:, ::-1]
        else:
            factor = np.linalg.cholesky(covariance)
        return centre, self.volatility * factor.mean(axis=0)


@dataclass(frozen=True)
class Ripple:
    """A cosine wave under a narrow Gaussian, on the unit cube. Its faces are 8 widths away."""

    dim: int = 6
    width: float = 0.05
    frequency: float = 10.0

    def __call__(self, points):
        offsets = points - np.linspace(0.4, 0.6, self.dim)
        peak = np.exp(-0.5 * np.square(offsets / self.width).sum(axis=-1))
        return peak * np.cos(self.frequency * offsets.sum(axis=-1))

    @property
    def integral(self):
        damping = np.exp(-0.5 * (self.frequency * self.width) ** 2)
        return (np.sqrt(2 * np.pi) * self.width * damping) ** self.dim
