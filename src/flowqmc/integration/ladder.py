"""Building a transport rung by rung, and climbing only as far as pays."""

import math
from dataclasses import replace

import numpy as np

from flowqmc.estimation.first_look import look_at_outputs
from flowqmc.estimation.run import Run
from flowqmc.fitting import mixture_fit
from flowqmc.fitting.adaptation import exploring, sample_charts
from flowqmc.fitting.widening import exploring_base, far_base
from flowqmc.integration.alignment import GRADIENT_POINTS, aligned
from flowqmc.integration.costs import PILOT_REPLICATES, Costs
from flowqmc.integration.goal import Goal
from flowqmc.integration.method import Method
from flowqmc.integration.pilots import Variants
from flowqmc.integration.scouting import Scout
from flowqmc.integration.verdict import mass_at_bounds
from flowqmc.maps.draws import Draws
from flowqmc.maps.mixture import Mixture
from flowqmc.maps.transport import Survey, Transport
from flowqmc.progress import Progress
from flowqmc.targets.density import Density, is_costly

FINAL_STREAM, _PILOT_STREAM = 0, 1

_MENDING_ATTEMPTS = 6
_FLOW_ATTEMPTS = 3
_MOST_FLOWS = 8
_POLISHING_DRAWS = 2**15
_FAIR_MISFIT = 0.05
_NEARLY_EXACT = 1e-3  # above this misfit, a long run meets rare large weights
_CLOSE_MISFIT = 1e-5  # a map this close needs neither polish nor a flow


class Ladder:
    """Improves a map for as long as the work saved exceeds the work spent.

    `run` always holds the best map so far, with a pilot of it.
    """

    def __init__(
        self, scout: Scout, goal: Goal, seed: int, replicates: int, progress: Progress
    ) -> None:
        self.scout, self.goal, self.seed, self.progress = scout, goal, seed, progress
        self.density: Density = scout.density
        self.method: Method = scout.method
        self.costs = Costs(goal, scout.density)
        self.draws = scout.draws
        self.variants = self._variants(scout.mixture)
        transport = self.variants[self.variants.usual]
        self.integrand = scout.integrand(transport)
        self.reference = look_at_outputs(self.density, self.integrand, transport)
        self.earlier: list[tuple[float, float]] = []
        self.compared = False
        self._pilots = 0
        self.run = self.new_run(transport, (seed, FINAL_STREAM), replicates)

    def new_run(self, transport: Transport, stream: tuple[int, ...], replicates: int) -> Run:
        """An empty run of `transport` on the outputs."""
        return Run(self.density, self.integrand, transport, self.reference, stream, replicates)

    def climb(self, first_n: int) -> None:
        """Go up from `run`, which is first grown to `first_n` points per replicate."""
        self.run.extend(first_n)
        self._mend_tails()
        if self.method.flow:
            self._add_flows()
            return
        self._focus()
        if len(self.scout.mixture) > 1 and self.costs.pilots_pay(self.run):
            self._choose_setting()
            self._try_one_chart()
        if size := self._polishing_size():
            self._polish(size)
        self._choose_setting()
        if self._aligning_pays():
            self._align()
        if self.method.flow is None and self._flow_pays():
            self._add_flows()

    def surveyed(self) -> Transport:
        """The best map, with what the verdict needs to know of how it was found."""
        transport = self.run.transport
        uncovered = self.scout.exploration.uncovered_mass(transport)
        settled = self.scout.settled or (transport.has_flow and self.costs.is_sound(self.run))
        at_bounds = 0.0 if self.scout.draws is None else mass_at_bounds(self.run, self.scout.draws)
        searched = self.scout.exploration.search.thorough
        survey = Survey(
            self.density.fingerprint, uncovered, settled, tuple(self.earlier), at_bounds, searched
        )
        return replace(transport, survey=survey)

    def _mend_tails(self) -> None:
        """Adapt while the weights are heavy-tailed; each round reaches a little further."""
        for _ in range(1 if is_costly(self.density) else _MENDING_ATTEMPTS):
            estimate = self.run.estimate
            allowed = max(self.goal.tightest / 3, estimate.log_evidence_stderr / 10)
            astray = self.run.astray_mass > 0 and self._missed(self.run) > allowed
            if not (self.scout.settled and (astray or estimate.weight_tail.exceeds(0.5))):
                return
            self.progress.show("Following the tails")
            self.draws = self.scout.adapt_further(self.run.draws)
            variants = self._variants(self.scout.mixture)
            run = self._pilot(variants[variants.usual], 2 * self.run.n)
            if self._missed(run) < self._missed(self.run) if astray else self._improves(run):
                self._adopt(run, variants)

    def _missed(self, run: Run) -> float:
        """The mass that a map misses in a neck, by its own guess or by the draws of later maps."""
        return max(run.astray_mass, 2 * self.scout.exploration.uncovered_mass(run.transport))

    def _focus(self) -> None:
        """Add charts where outputs come from, if that is not where the density's mass is."""
        estimate = self.run.estimate
        if self.integrand.function is None or self.integrand.log_volume is not None:
            return
        wanted = (self.goal.excesses(estimate)[:-1] > 1) | (estimate.hits == 0)
        rare = wanted & (estimate.hits < estimate.effective_size / 100)
        if not rare.any() or self.method.charts is not None:
            return
        self.progress.show("Looking for where the integrand is large")
        focused = self.scout.focus(self.integrand, self.reference.centre, rare, self.run)
        if focused is not None:
            variants = self._variants(*focused)
            run = self._pilot(variants[variants.usual], 2 * self.run.n)
            # With so few hits, the old map's error bar is no basis for a comparison.
            if estimate.hits[rare].min() < 10 or self.costs.beats(run, self.run):
                self._adopt(run, variants)

    def _choose_setting(self) -> None:
        """Compare the bases and point sets of the present maps, once."""
        if not self.variants.compared and self.costs.pilots_pay(self.run):
            self._adopt(self._best(self.variants))

    def _polish(self, size: int) -> None:
        """Refit to draws from far out, where a long run would otherwise meet large weights."""
        self.progress.show("Refining the map")
        old = self.run.transport.mixture
        far = self.run.transport.with_bases([far_base(old.dim)] * len(old))
        draws = Draws.joined(sample_charts(self.density, far, size, self.scout.rng))
        new = mixture_fit.refit(old, draws, self.scout.aims.curve_above, _POLISHING_DRAWS)
        better = min(old, new, key=lambda mixture: mixture_fit.misfit(mixture, draws))
        variants = replace(self._variants(better, draws), fitted_draws=_POLISHING_DRAWS // 2)
        if mixture_fit.misfit(better, draws) > _NEARLY_EXACT:
            variants.lowest_level = 2  # pilots are too short to meet the large weights
        if self._covers(run := self._pilot(variants[variants.usual])):
            self._adopt(run, variants)

    def _polishing_size(self) -> int:
        scout = self.scout
        is_plain = scout.focused or self.integrand.log_volume is not None
        close = _CLOSE_MISFIT if self.goal.n else max(_CLOSE_MISFIT, self.goal.tightest)
        if is_plain or not scout.settled or scout.misfit < close:
            return 0
        return self.costs.polishing_size(self.run)

    def _align(self) -> None:
        """Give the first coordinates of the point set to the directions that matter."""
        mixture, active = aligned(self.run, self.scout.rng)
        if active <= mixture.dim / 2:
            transport = exploring(mixture, self.density.cuts)
            variants = replace(self.variants, transport=transport, active=active, compared=False)
            if self._improves(run := self._best(variants)):
                self._adopt(run, variants)

    def _aligning_pays(self) -> bool:
        """The default outputs are the coordinates, so all directions matter to them."""
        mixture, has_f = self.run.transport.mixture, self.integrand.function is not None
        if not (has_f and mixture.dim > 1 and all(c.is_affine for c in mixture.components)):
            return False
        return self.costs.aligning_pays(
            self.run, GRADIENT_POINTS * (mixture.dim + 1) * len(mixture)
        )

    def _try_one_chart(self) -> None:
        """Sharp borders between charts can cost more than the charts gain."""
        draws = self.variants.draws
        if draws is None or self.scout.misfit < 1e-3 or self.method.charts is not None:
            return
        single = Mixture.of([mixture_fit.covering(draws)])
        single = mixture_fit.refit(single, draws, self.scout.aims.curve_above)
        if mixture_fit.misfit(single, draws) < 4:
            variants = self._variants(single, draws)
            if self._improves(run := self._best(variants)):
                self._adopt(run, variants)

    def _keeps_arms(self, transport: Transport) -> bool:
        """Whether a new map reaches them as well as the old; a pilot would not notice a loss."""
        best = self.scout.exploration.best
        if not best.found_arms:
            return True
        allowed = max(self.scout.aims.negligible_mass, 2 * best.missed_by(self.run.transport))
        return best.missed_by(transport) < allowed

    def _add_flows(self) -> None:
        """Fit flows, with more steps if they fold, and keep them if they help or are forced."""
        from flowqmc.integration.flows import with_flows  # its libraries are slow to import

        method, draws = self.method, self._training_draws()
        plain = self._variants(self._under_flows(draws)).transport
        for _ in range(_FLOW_ATTEMPTS):
            transport = with_flows(
                self.density, plain, draws, method, self.scout.rng, self.progress
            )
            seen = Draws.pooled([draws, self._explore(transport)])
            # A flow in many directions leaves rare large weights, which a pilot does not meet.
            is_rough = any(chart.flow and chart.flow.active > 3 for chart in transport.charts)
            variants = Variants(transport, seen, method, lowest_level=int(is_rough))
            run = self._best(variants)
            if method.flow and method.tuning_steps and not self._covers(run):
                method = replace(method, tuning_steps=0)  # tuning has lost mass
                continue
            if not (method.flow or self._improves(run)):
                return
            self._adopt(run, variants)
            if not run.tally.folded:
                return
            method = replace(method, steps=2 * method.steps)

    @property
    def _unsplit(self) -> Mixture:
        """One component for each mode: a flow does the work of the others."""
        unsplit = self.scout.exploration.best.unsplit if self.method.charts is None else None
        return unsplit or self.scout.mixture

    def _under_flows(self, draws: Draws) -> Mixture:
        """The plainest mixture for flows to build on. A bend that half fits is in their way."""
        if not self.scout.settled:  # adaptation stopped short of the tails
            return Mixture.of([mixture_fit.fit_component(mixture_fit.covering(draws), draws)])
        mixture = mixture_fit.refit(self._unsplit, draws, self.scout.aims.curve_above)
        affine = mixture_fit.refit(mixture, draws)
        curved_misfit, affine_misfit = (mixture_fit.misfit(m, draws) for m in (mixture, affine))
        return mixture if curved_misfit < 0.3 * affine_misfit else affine

    def _training_draws(self) -> Draws:
        """Every evaluation so far, and more of them where they are cheap."""
        batches = [self.run.draws, *([] if self.draws is None else [self.draws])]
        if not is_costly(self.density):
            batches.append(self._explore(self.run.transport))
        return self.scout.with_known(Draws.pooled(batches))

    def _explore(self, transport: Transport) -> Draws:
        """Fresh draws from the maps under heavy-tailed bases, to see their tails."""
        wide = transport.with_bases([exploring_base(transport.dim)] * len(transport.charts))
        n = 2 ** int(math.log2(np.clip(0.5 / wide.seconds, 1024, 2**15)))
        n = 256 * transport.fewest_points if is_costly(self.density) else n
        return Draws.joined(sample_charts(self.density, wide, n, self.scout.rng))

    def _best(self, variants: Variants) -> Run:
        return variants.best(self._pilot, self.goal, self.costs.growth(self.run))

    def _improves(self, run: Run) -> bool:
        is_better = self.costs.beats(run, self.run)
        return is_better and self._covers(run) and self._keeps_arms(run.transport)

    def _adopt(self, run: Run, variants: Variants | None = None) -> None:
        estimate = self.run.estimate
        if self.costs.is_sound(self.run):
            self.earlier.append((estimate.log_evidence, estimate.log_evidence_stderr))
        self.run, self.variants = run, variants or self.variants

    def _pilot(self, transport: Transport, n: int | None = None) -> Run:
        self.compared, self._pilots = True, self._pilots + 1
        self.progress.show("Comparing maps", detail=f"pilot {self._pilots}")
        run = self.new_run(transport, (self.seed, _PILOT_STREAM, self._pilots), PILOT_REPLICATES)
        run.extend(max(n or self.costs.pilot_size(self.run), 8 * transport.fewest_points))
        return run

    def _flow_pays(self) -> bool:
        scout, mixture = self.scout, self._unsplit
        if scout.misfit < _CLOSE_MISFIT or len(mixture) > _MOST_FLOWS:
            return False
        if mixture.dim <= 3 and scout.misfit < _FAIR_MISFIT and self.costs.is_sound(self.run):
            return False  # a widened lattice then needs smoothness, and no closer fit
        if scout.focused or self.integrand.log_volume is not None:
            return False  # the size of an integrand has zeros and steps, which flows learn badly
        if not scout.settled and scout.exploration.known is None:
            return False  # there are no draws of the whole density to learn from
        return self.costs.flow_pays(self.run, mixture, self.method)

    def _covers(self, run: Run) -> bool:
        """Whether a new map still finds the old one's evidence, and reaches the same draws."""
        new, old = run.estimate, self.run.estimate
        allowed = 6 * math.hypot(new.log_evidence_stderr, old.log_evidence_stderr) + 1e-3
        if not new.log_evidence > old.log_evidence - allowed:
            return False
        before, after = (
            self.scout.exploration.uncovered_mass(r.transport) for r in (self.run, run)
        )
        return after <= 2 * before + 1e-5

    def _variants(self, mixture: Mixture, draws: Draws | None = None) -> Variants:
        transport = exploring(mixture, self.density.cuts)
        # Without widening, the error bar of a map that is not nearly exact is too small.
        lowest_level = int(self.scout.misfit > _NEARLY_EXACT * mixture.dim)
        return Variants(transport, draws or self.draws, self.method, lowest_level=lowest_level)
