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

    def payoff(self, increments, xp=np):
        """The discounted payoff, from the standard normal increments of the path in date order."""
        centre, loadings = self._log_average()
        average = xp.exp(centre + increments @ loadings)
        return np.exp(-self.rate) * xp.maximum(average - self.strike, 0.0)

    @property
    def price(self):
        centre, loadings = self._log_average()
        sd = np.linalg.norm(loadings)
        moneyness = (centre - np.log(self.strike)) / sd
        gain = np.exp(centre + sd**2 / 2) * special.ndtr(moneyness + sd)
        return np.exp(-self.rate) * (gain - self.strike * special.ndtr(moneyness))

    def _log_average(self):
        """The log of the geometric mean is centre + loadings · increments."""
        times = np.arange(1, self.dates + 1) / self.dates
        centre = np.log(self.spot) + (self.rate - self.volatility**2 / 2) * times.mean()
        return centre, self.volatility * times[::-1] / np.sqrt(self.dates)
