"""Cao and Leung's conditions for omitting cross-fitting, as ratios.

Each bound is on how far a learner can move when `replaced` of its n observations are drawn again.
Neighbourhood stability asks that √n times the bound tend to 0. docs/guide/dependent-data.md lists the
constants where they differ from the paper's.
"""

import math
from collections.abc import Mapping
from dataclasses import dataclass
from operator import itemgetter
from typing import Any

lazy from scipy.special import lambertw

from aipw_theory.exceptions import InputError, WayOut
from aipw_theory.network.neighbourhoods import MAX_STEPS, TooManyPairsError, UnitLayout
from aipw_theory.results import Result, result_class, result_field

GROWTH = ("exponential", "polynomial")
_MAX_LOG_RADIUS = 200  # of a radius: far past any study, and short of overflow


@dataclass(frozen=True, kw_only=True)
class PenalisedBound:
    """A convex loss plus λ‖g‖² over a kernel space. `penalty_needed` is the λ at which the ratio is 1."""

    penalty: float
    bound: float
    ratio: float
    penalty_needed: float


@dataclass(frozen=True, kw_only=True)
class SgdBound:
    """One pass with steps t^(−a)/β. The bound needs `step_condition` ≤ 1, as it is from `smallest_n` on."""

    step_exponent: float
    bound: float
    ratio: float
    step_exponent_needed: float
    step_condition: float
    smallest_n: float


@dataclass(frozen=True, kw_only=True)
class BaggingBound:
    """A mean of `bags` fits on subsamples. The bound is on the root mean square change."""

    subsample: int
    bags: int
    bound: float
    ratio: float
    subsample_needed: float
    bags_needed: float


@dataclass(frozen=True, kw_only=True)
class Mixing:
    """β-mixing at distance r is exp(−rate·r), r^(−rate), or 0 beyond r = rate."""

    kind: str
    rate: float
    slack: float

    def compute_radius(self, n: int) -> float:
        """Return the distance at which n·β is n^(1 − slack)."""
        if self.kind == "m-dependent":
            return self.rate
        steps = self.slack * math.log(n) / self.rate
        return steps if self.kind == "exponential" else math.exp(min(steps, _MAX_LOG_RADIUS))


@dataclass(frozen=True, kw_only=True)
class Growth:
    """The neighbourhoods of the radius that the mixing calls for. Their size grows like n^exponent."""

    how: str
    n: int
    radius: float
    mean: float
    largest: float
    exponent: float


@result_class
class Conditions(Result):
    """The radius that the mixing rate calls for, and what it costs each learner."""

    report_function = "network:format_conditions"

    n: int = result_field("The number of units.")
    mixing: str = result_field("The kind of mixing.")
    rate: float = result_field("Its rate.")
    slack: float = result_field("The radius makes n times the mixing coefficient n^(1 - slack).")
    radius: float = result_field("That radius. On a graph it is rounded up.")
    growth: str = result_field("The formula for the neighbourhoods' size, or how it was measured.")
    mean_neighbourhood: float = result_field(
        "The mean number of units within the radius of one, itself included."
    )
    largest_neighbourhood: float = result_field("The largest such number.")
    neighbourhood_ratio: float = result_field("The mean over sqrt(n).")
    growth_exponent: float = result_field("Neighbourhoods grow like n to this power.")
    compatible: bool = result_field("Whether that power is below 0.5.")
    replaced: float = result_field("The most units in two neighbourhoods.")
    m_estimator: PenalisedBound = result_field(
        "A penalised M-estimator's `bound`, its `ratio` to 1/sqrt(n), and the penalty needed."
    )
    sgd: SgdBound = result_field(
        "Those values for stochastic gradient descent, with the step exponent needed."
    )
    bagging: BaggingBound = result_field("Those values for bagging, with the subsample and the bags needed.")


def compute_penalised_bound(
    n: int, replaced: float, penalty: float, lipschitz: float, kernel_bound: float
) -> PenalisedBound:
    """Return C²σN/(λn), with C² = sup κ(z, z). It is twice the constant of the paper's Proposition 2."""
    needed = kernel_bound * lipschitz * replaced / math.sqrt(n)
    bound = needed / (penalty * math.sqrt(n))
    return PenalisedBound(penalty=penalty, bound=bound, ratio=needed / penalty, penalty_needed=needed)


def compute_sgd_bound(
    n: int,
    replaced: float,
    exponent: float,
    lipschitz: float,
    smoothness: float,
    convexity: float,
    feature_bound: float,
) -> SgdBound:
    """Return (2L/β)·n^(−a)·N (Proposition 3), times the bound on ‖x‖ for a linear prediction."""
    scale, complement = 2 * lipschitz / smoothness * feature_bound * replaced, 1 - exponent
    factor = exponent * complement / (1 - 2**-complement) * smoothness / convexity
    # factor·log(n)/n^complement = 1 has its larger root on the lower branch of Lambert's W.
    log_smallest = (
        -lambertw(-complement / factor, -1).real / complement if complement / factor < 1 / math.e else 0.0
    )
    return SgdBound(
        step_exponent=exponent,
        bound=scale * n**-exponent,
        ratio=scale * n ** (0.5 - exponent),
        step_exponent_needed=0.5 + math.log(scale) / math.log(n),
        step_condition=factor * math.log(n) / n**complement,
        smallest_n=math.exp(log_smallest) if log_smallest < 700 else math.inf,  # past that, exp overflows
    )


def compute_bagging_bound(n: int, replaced: float, subsample: int, bags: int, span: float) -> BaggingBound:
    """Return span·√(q² + q(1 − q)/B), where q = mN/n bounds the share of bags with a replaced unit.

    `span` is the range of the base learner's predictions. The two terms, times √n, are small when
    m ≪ √n/N and B ≫ mN, which are the rates of Proposition 4 for the second moment.
    """
    q = min(subsample * replaced / n, 1)
    bound = span * math.sqrt(q**2 + q * (1 - q) / bags)
    return BaggingBound(
        subsample=subsample,
        bags=bags,
        bound=bound,
        ratio=bound * math.sqrt(n),
        subsample_needed=math.sqrt(n) / replaced,
        bags_needed=subsample * replaced,
    )


def compute_subsample_size(rows: int) -> int:
    """Return the subsample size of the paper's simulation."""
    return min(round(10 * rows ** (1 / 3)), rows)


def evaluate_conditions(mixing: Mixing, growth: Growth, constants: Mapping[str, Any]) -> Conditions:
    """Bound each learner's change when two of the largest neighbourhoods are drawn again.

    `constants` has the bounds' parameters, under the names of the options of `dependent.check`.
    """
    n, replaced = growth.n, min(2 * growth.largest, growth.n)
    penalised = itemgetter("penalty", "lipschitz", "kernel_bound")(constants)
    sgd = itemgetter("step_exponent", "lipschitz", "smoothness", "convexity", "feature_bound")(constants)
    return Conditions(
        n=n,
        mixing=mixing.kind,
        rate=mixing.rate,
        slack=mixing.slack,
        radius=growth.radius,
        growth=growth.how,
        mean_neighbourhood=growth.mean,
        largest_neighbourhood=growth.largest,
        neighbourhood_ratio=growth.mean / math.sqrt(n),
        growth_exponent=growth.exponent,
        compatible=growth.exponent < 0.5,  # the theorem needs neighbourhoods that are small beside √n
        replaced=replaced,
        m_estimator=compute_penalised_bound(n, replaced, *penalised),
        sgd=compute_sgd_bound(n, replaced, *sgd),
        bagging=compute_bagging_bound(n, replaced, *itemgetter("subsample", "bags", "span")(constants)),
    )


def compute_growth(mixing: Mixing, n: int, kind: str, rate: float, constant: float) -> Growth:
    """Return the growth of neighbourhoods with constant·exp(rate·r) or constant·r^rate units."""
    radius = mixing.compute_radius(n)
    log_size = math.log(constant) + rate * (radius if kind == "exponential" else math.log(max(radius, 1)))
    size = n if log_size >= math.log(n) else math.exp(max(log_size, 0))
    if mixing.kind == kind:
        exponent = mixing.slack * rate / mixing.rate
    else:
        exponent = math.inf if mixing.kind == "polynomial" else 0.0
    return Growth(how=kind, n=n, radius=radius, mean=size, largest=size, exponent=exponent)


def measure_growth(mixing: Mixing, layout: UnitLayout) -> Growth:
    """Measure every neighbourhood in `layout`, or a sample of them if that would take too long."""
    if layout.n < 2:
        raise InputError("The conditions need at least two units.")
    radius = mixing.compute_radius(layout.n)
    if layout.on_graph and radius > MAX_STEPS:
        raise InputError(
            f"This mixing rate needs a radius of {radius:.3g}, and a graph is measured up to {MAX_STEPS}.",
            [WayOut("`n` with `growth` and `growth_rate` in place of the graph")],
            MAX_STEPS,
        )
    balls = layout.within(math.ceil(radius) if layout.on_graph else radius)
    try:
        sizes, how = balls.sizes, "measured"
    except TooManyPairsError:
        sizes, how = balls.probe[0], f"measured on {len(balls.probe[0])} random units"
    mean = float(sizes.mean())
    return Growth(
        how=how,
        n=balls.n,
        radius=balls.radius,
        mean=mean,
        largest=float(sizes.max()),
        exponent=math.log(mean) / math.log(balls.n),
    )
