"""Building a transport rung by rung, and climbing only as far as pays."""

import math
from dataclasses import replace

import numpy as np

from flowqmc.estimation.run import Run, look_at_outputs
from flowqmc.exploration import mixture_fit
from flowqmc.exploration.adaptation import sample_charts
from flowqmc.integration.flows import flow_seconds, with_flows
from flowqmc.integration.goal import DEFAULT_REPLICATES, Goal
from flowqmc.integration.method import Method
from flowqmc.integration.pilots import Variants, pilot_error
from flowqmc.integration.scouting import Scout
from flowqmc.integration.verdict import mass_at_bounds
from flowqmc.progress import Progress
from flowqmc.targets.density import Density, is_costly
from flowqmc.transport.draws import Draws
from flowqmc.transport.mixture import Mixture
from flowqmc.transport.transport import Survey, Transport
from flowqmc.transport.widening import exploring_base

FINAL_STREAM, _PILOT_STREAM = 0, 1

_FEWEST_EVALUATIONS_FOR_A_FLOW = 20_000
_MENDING_ATTEMPTS = 4
_PILOT_REPLICATES = 8
_LARGEST_PILOT = 8192
_PILOTS_PAY_FROM = 24  # times the points of one pilot
_GOOD_ENOUGH = 1e-6  # at full effort, no flow is tried once errors are below this share of an sd


class Ladder:
    """Improves a map for as long as the work saved exceeds the work spent.

    Costs come from a model and not from the clock, so a seed fixes the outcome. `run` always holds
    the best map so far, with a pilot of it.
    """

    def __init__(
        self, scout: Scout, goal: Goal, seed: int, replicates: int, progress: Progress
    ) -> None:
        self.scout, self.goal, self.seed, self.progress = scout, goal, seed, progress
        self.density: Density = scout.density
        self.method: Method = scout.method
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
        self._focus()
        if self.method.flow:
            self._add_flows()
            return
        if self._pilots_pay():
            self._try(self.variants)
            if len(self.scout.mixture) > 1 and self.method.charts is None and self._pilots_pay():
                self._try_one_chart()
        if self.method.flow is None and self._flow_pays():
            self._add_flows()

    def surveyed(self) -> Transport:
        """The best map, with what the verdict needs to know of how it was found."""
        transport = self.run.transport
        uncovered = self.scout.exploration.uncovered_mass(transport)
        settled = self.scout.settled or (transport.has_flow and self._is_sound(self.run))
        at_bounds = 0.0 if self.scout.draws is None else mass_at_bounds(self.run, self.scout.draws)
        survey = Survey(self.density.signature, uncovered, settled, tuple(self.earlier), at_bounds)
        return replace(transport, survey=survey)

    def _mend_tails(self) -> None:
        """Adapt further while the weights are heavy-tailed; each round reaches a little further."""
        for _ in range(_MENDING_ATTEMPTS):
            astray = self.run.astray_mass > self.goal.tightest / 3
            if not (self.scout.settled and (astray or self.run.estimate.weight_tail.exceeds(0.5))):
                return
            self.progress.show("Following the tails")
            self.draws = self.scout.adapt_further(self.run.draws)
            variants = self._variants(self.scout.mixture)
            run = self._pilot(variants[variants.usual], 2 * self.run.n)
            if self._covers(run):
                self._adopt(run, variants)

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
            mixture, draws = focused
            self.variants = self._variants(mixture, draws)
            self._adopt(self._pilot(self.variants[self.variants.usual], self.run.n))

    def _try_one_chart(self) -> None:
        """Sharp borders between charts can cost more than the charts gain."""
        draws = self.variants.draws
        if draws is not None and self.scout.misfit > 1e-3:
            single = Mixture.of([mixture_fit.covering(draws)])
            variants = self._variants(
                mixture_fit.refit(single, draws, self.scout.aims.curve_above), draws
            )
            if mixture_fit.misfit(variants.transport.mixture, draws) < 4:
                self._try(variants)

    def _add_flows(self) -> None:
        """Fit flows, with twice the steps if they fold, and keep them if they help or are forced."""
        method, draws = self.method, self._training_draws()
        base = self._variants(self._under_flows(draws)).transport
        for attempt in range(3):
            transport = with_flows(self.density, base, draws, method, self.scout.rng, self.progress)
            variants = Variants(
                transport, Draws.pooled([draws, self._explore(transport)]), method, 0.0
            )
            run = self._best(variants)
            if not self._covers(run) and method.tuning_steps and method.flow:
                method = replace(method, tuning_steps=0)
            elif run.tally.folded and attempt < 2 and (method.flow or self._beats(run)):
                method = replace(method, steps=2 * method.steps)
            else:
                break
            if method.flow:
                self._adopt(run, variants)
        if method.flow or (self._covers(run) and self._beats(run)):
            self._adopt(run, variants)

    def _under_flows(self, draws: Draws) -> Mixture:
        """The plainest mixture for flows to build on. A bend that only half fits is in their way."""
        if not self.scout.settled:  # adaptation stopped short of the tails
            return Mixture.of([mixture_fit.fit_component(mixture_fit.covering(draws), draws)])
        mixture = self.scout.exploration.best.unsplit if self.method.charts is None else None
        mixture = mixture_fit.refit(
            mixture or self.scout.mixture, draws, self.scout.aims.curve_above
        )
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

    def _try(self, variants: Variants) -> None:
        run = self._best(variants) if self._pilots_pay() else None
        if run is not None and (
            variants is self.variants or (self._covers(run) and self._beats(run))
        ):
            self._adopt(run, variants)

    def _best(self, variants: Variants) -> Run:
        final = min(self.goal.points_needed(self.run), self.density.budget.granted)
        growth = (self.goal.n or final / DEFAULT_REPLICATES) / self._pilot_size()
        return variants.best(self._pilot, self.goal, float(np.clip(growth, 1, 64)))

    def _adopt(self, run: Run, variants: Variants | None = None) -> None:
        estimate = self.run.estimate
        if self._is_sound(self.run):
            self.earlier.append((estimate.log_evidence, estimate.log_evidence_stderr))
        self.run, self.variants = run, variants or self.variants

    def _pilot(self, transport: Transport, n: int | None = None) -> Run:
        self.compared, self._pilots = True, self._pilots + 1
        self.progress.show("Comparing maps", detail=f"pilot {self._pilots}")
        run = self.new_run(transport, (self.seed, _PILOT_STREAM, self._pilots), _PILOT_REPLICATES)
        run.extend(max(n or self._pilot_size(), 8 * transport.fewest_points))
        return run

    def _pilot_size(self) -> int:
        """Close to the final size, since the best widening grows with it, but a small part of the cost."""
        budget = self.density.budget
        if self.goal.n is None:
            points = self.goal.points_needed(self.run) / (2 * _PILOTS_PAY_FROM)
        else:
            points = self.goal.n * (0.5 if is_costly(self.density) else _PILOT_REPLICATES)
        points = min(
            points, budget.granted / (2 * _PILOTS_PAY_FROM), 1 / self.run.seconds_per_point
        )
        return 2 ** int(math.log2(np.clip(points / _PILOT_REPLICATES, 64, _LARGEST_PILOT)))

    def _pilots_pay(self) -> bool:
        pilot_points = _PILOT_REPLICATES * max(
            self._pilot_size(), 8 * self.run.transport.fewest_points
        )
        if self.goal.n is not None:
            is_quick = not is_costly(self.density) and self.integrand.seconds < 1e-3
            return is_quick or self.goal.n >= 2 * pilot_points
        affordable = min(self.goal.points_needed(self.run), self.density.budget.granted)
        return affordable > _PILOTS_PAY_FROM * pilot_points and self._seconds_needed(self.run) > 0.2

    def _flow_pays(self) -> bool:
        if self.scout.misfit < 1e-5 or self.integrand.log_volume is not None or self.scout.focused:
            return False
        if not self.scout.settled and self.scout.exploration.known is None:
            return False  # there are no draws of the whole density to learn from
        cost = flow_seconds(self.density, self.run.transport, self.method)
        if cost > self.density.budget.seconds_left or len(self.run.transport.charts) > 8:
            return False
        if self.goal.n is not None:
            return (
                self.goal.excess(self.run.estimate) * self.goal.tightest > _GOOD_ENOUGH
                and self.goal.n >= 1024
            )
        if self.density.budget.granted < _FEWEST_EVALUATIONS_FOR_A_FLOW:
            return False
        limited = self.goal.points_needed(self.run) > self.density.budget.granted
        return (
            limited or not self._is_sound(self.run) or self._seconds_needed(self.run) > 2.5 * cost
        )

    def _seconds_needed(self, run: Run) -> float:
        return self.goal.points_needed(run) * run.seconds_per_point

    def _beats(self, run: Run) -> bool:
        """Whether `run` reaches the goal sooner; in fewer points, if those are what is limited."""
        rivals = run, self.run
        if self._is_sound(run) != self._is_sound(self.run):
            return self._is_sound(run)
        new, old = (self.goal.points_needed(r, pilot_error(r, self.goal)) for r in rivals)
        if self.goal.n is not None or old > self.density.budget.granted:
            return new < old
        return new * run.seconds_per_point < old * self.run.seconds_per_point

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

    def _is_sound(self, run: Run) -> bool:
        estimate = run.estimate
        return estimate.effective_size > 100 and not estimate.weight_tail.spoils(self.goal.loosest)

    def _variants(self, mixture: Mixture, draws: Draws | None = None) -> Variants:
        bases = [exploring_base(mixture.dim)] * len(mixture)
        return Variants(
            Transport.over(mixture, bases, self.density.cuts),
            draws or self.draws,
            self.method,
            self.scout.misfit,
        )
