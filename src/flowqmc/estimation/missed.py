"""The error from mass that a run is too short to meet.

The scatter of the replicates says nothing of rare, large weights that none of them met. Draws of
the density from other proposals show where those are.
"""

import math
from dataclasses import dataclass, replace

import numpy as np

from flowqmc.estimation.estimate import Estimate
from flowqmc.maps.draws import Draws
from flowqmc.maps.transport import Reach, Transport
from flowqmc.maps.unit_box import UnitBox
from flowqmc.targets.batches import outputs_in_tasks
from flowqmc.targets.density import Density, is_costly
from flowqmc.targets.outputs import Integrand
from flowqmc.weights import weighted_quantile

_UNSEEN_HITS = 2.0  # a region that expects fewer points than this may well get none
_UNDERSTATEMENT = 2.0  # the draws reach only a part of such a region themselves
_RARE = _UNSEEN_HITS / 512  # a chance that even the shortest run may miss


@dataclass(frozen=True, eq=False)
class MissedMass:
    """Places with unusually large weights, the largest first.

    Attributes:
        chances: that one point of the map lands in each.
        log_masses: the density's mass in each, beyond what a usual weight would account for.
        outputs: those at each.
    """

    chances: np.ndarray
    log_masses: np.ndarray
    outputs: np.ndarray

    @classmethod
    def none(cls, integrand: Integrand) -> "MissedMass":
        return cls(np.empty(0), np.empty(0), np.empty((0, integrand.layout.size)))

    @classmethod
    def of(
        cls, transport: Transport, draws: Draws, tops: Draws, density: Density, integrand: Integrand
    ) -> "MissedMass":
        """By `draws` of the density, or of the density times the size of its outputs.

        The `tops` of its modes stand for those too light to be among the draws. If one lies far
        away, it can still move a mean by many standard errors.
        """
        bulk = draws.thinned(16384)
        reach, count = transport.reach(bulk.points), len(bulk)
        log_usual, draws = usual_log_weight(bulk, reach), Draws.joined([bulk, tops])
        log_factors = np.append(reach.log_factor, transport.reach(tops.points).log_factor)
        log_weights = draws.log_density + log_factors
        chances, excess = np.exp(draws.log_weights - log_weights), log_weights - log_usual
        order = np.argsort(-excess, kind="stable")[: np.sum(excess > 0)]
        # A far mode may also lie in a heavy tail of the base, which reaches it only in theory.
        is_remote = (excess <= 0) & (chances < _RARE / transport.fewest_points)
        others = count + np.flatnonzero(is_remote[count:])
        order, excess[count:] = np.append(order, others[np.argsort(chances[others])]), np.inf
        order = order[np.cumsum(chances[order]) - chances[order] < _RARE]
        if not len(order):
            return cls.none(integrand)
        most = min(32 if is_costly(density) else 512, max(2**21 // integrand.layout.size, 4))
        leverage = _leverage(draws.points[order], bulk, density.unit_box)
        rows, log_scales = draws.take(order).thinning(most, leverage)
        rows, evaluation = order[rows], density.evaluate(draws.points[order[rows]])
        log_sizes = draws.log_weights[rows] + log_scales
        log_masses = log_sizes + evaluation.log_density - draws.log_density[rows]
        outputs = outputs_in_tasks(density, integrand, evaluation, np.arange(len(rows)))
        return cls(
            np.exp(log_sizes - log_weights[rows]),
            log_masses + np.log(-np.expm1(-excess[rows])),
            np.nan_to_num(outputs, posinf=0, neginf=0),
        )

    def share(self, estimate: Estimate, points: float) -> float:
        """The share of the whole mass that a run of so many `points` is likely to miss."""
        missed = self._unseen(estimate, points).sum()
        return float(missed / (1 + missed))

    def errors(self, estimate: Estimate, points: float, is_plain: bool) -> Estimate:
        """`estimate` with no errors but those that so many `points` would have from this mass.

        Its spreads allow for that mass too, since a tolerance is a share of the true ones.
        """
        shares = _UNDERSTATEMENT * self._unseen(estimate, points)
        with np.errstate(all="ignore"):
            of_integral = shares @ np.abs(self.outputs)
            distances = np.abs(self.outputs - estimate.mean)
            of_mean = of_integral if is_plain else shares @ distances
            variance = shares @ distances**2 / _UNDERSTATEMENT / (1 + shares.sum()) * (not is_plain)
            return replace(
                estimate,
                stderr=of_mean,
                spread=np.hypot(estimate.spread, np.sqrt(np.nan_to_num(variance, posinf=0))),
                integral_stderr=np.where(
                    of_integral > 0, of_integral * np.exp(_log_unit(estimate)), 0.0
                ),
                relative_integral_stderr=np.nan_to_num(of_integral / np.abs(estimate.mean)),
                log_evidence_stderr=0.0 if is_plain else math.log1p(shares.sum()),
            )

    def _unseen(self, estimate: Estimate, points: float) -> np.ndarray:
        """The mass that the run misses in each place, over the mass that it finds."""
        before = np.cumsum(self.chances) - self.chances
        with np.errstate(all="ignore"):
            unseen = np.clip((_UNSEEN_HITS / points - before) / (self.chances + 1e-300), 0, 1)
        return unseen * np.exp(np.minimum(self.log_masses - _log_unit(estimate), 200))


def _leverage(points: np.ndarray, bulk: Draws, box: UnitBox) -> np.ndarray:
    """Squared distances from the `bulk` in the user's coordinates, to guess where f is large."""
    bulk = bulk.thinned(512)
    x, usual = (box.constrain(u)[0].clip(-1e100, 1e100) for u in (points, bulk.points))
    centre = bulk.weights @ usual
    distances = np.abs(x - centre) / (bulk.weights @ np.abs(usual - centre) + 1e-100)
    return 1 + distances.max(axis=1).clip(max=1e100) ** 2


def _log_unit(estimate: Estimate) -> float:
    """Over an infinite volume, means are integrals."""
    return estimate.log_evidence if math.isfinite(estimate.log_evidence) else 0.0


def usual_log_weight(draws: Draws, reach: Reach) -> float:
    """The log of a weight that a smooth map does not exceed, however far it is widened."""
    log_weights = draws.log_density + reach.log_factor
    high = float(weighted_quantile(log_weights, draws.weights, 0.8))
    # If much of the mass is out of reach, that quantile is itself among the large weights.
    return math.log(3) + min(high, draws.log_mass + math.log(30))
