"""A 0/1 outcome, whose noise follows from each arm's risk (docs/guide/choosing.md, "A 0/1 outcome")."""

import math
from dataclasses import dataclass, replace

import numpy as np

from aipw_theory.exceptions import InputError, WayOut
from aipw_theory.model.design import Outcome, Population, Treatment
from aipw_theory.model.estimator import Estimand
from aipw_theory.numerics.logistic_integrals import integrate_logistic
from aipw_theory.utils.arrays import FloatOrArray

_MAX_EXPONENT = 300.0  # keeps the square of an exponential within a float
_MAX_LOG_ODDS_SHIFT = 20.0  # leaves an arm some noise however large the coefficient of Z
_MAX_UNEVENNESS = 3.0  # a larger value is due to weights that are too rare to occur in a study, or clipped


@dataclass(frozen=True, kw_only=True)
class ArmNoise:
    """An arm's `share` of the noise in the estimate, and how its estimated variance follows its events.

    With equal weights that variance is proportional to r(1 − r), for the observed risk r. With uneven ones it
    is proportional to the power `unevenness` of that, since a high r is then mostly due to large weights.
    """

    share: float
    unevenness: float


def with_effect(population: Population, estimand: Estimand, effect: float) -> Population:
    """Return `population` with this `effect`, and for a 0/1 outcome with the noise that it implies."""
    outcome = replace(population.outcome, effect=effect)
    if (risk := outcome.risk) is None:
        return replace(population, outcome=outcome)
    if not 0 < risk + effect < 1:
        raise InputError(
            f"An effect of {effect:g} takes the risk from {risk:g} to {risk + effect:g}. "
            "It is a difference of two risks, which must both lie between 0 and 1.",
            [WayOut(f"an `effect` above {-risk:g} and below {1 - risk:g}")],
            -risk if effect < 0 else 1 - risk,
        )
    total, explained = risk * (1 - risk), (outcome.sd or 0.0) ** 2
    if explained >= total:
        raise InputError(
            f"`outcome_sd` is {outcome.sd:g}, but the whole sd of an outcome with this `risk` "
            f"is {total**0.5:.3g}.",
            [WayOut("a smaller one"), WayOut("covariates that explain nothing", {"outcome_sd": 0})],
            total**0.5,
        )
    coefficient = _compute_log_odds_coefficient(outcome)
    variances = (
        _compute_weighted_variance(population.treatment, estimand, arm, arm_risk, coefficient)
        for arm, arm_risk in enumerate((risk, risk + effect))
    )
    sigma0, sigma1 = (math.sqrt((1 - explained / total) * variance) for variance in variances)
    return replace(population, outcome=replace(outcome, sigma0=sigma0, sigma1=sigma1))


def compute_arm_noises(population: Population, estimand: Estimand) -> list[ArmNoise]:
    """Return the controls' and the treated's `ArmNoise`, by the classical formula."""
    treatment, outcome = population.treatment, population.outcome
    gamma, coefficient = _check_scalar(treatment.gamma), _compute_log_odds_coefficient(outcome)
    variances, unevenness = [], []
    for arm, sigma in enumerate((outcome.sigma0, outcome.sigma1)):
        central, tail = _split_squared_weight(treatment, estimand, arm)
        variances.append(sigma**2 * (central + tail))
        # An event's weight is about a constant plus lognormal odds, whose relative variance is exp(γ²) − 1.
        odds = tail * math.exp(min((1 - 2 * arm) * gamma * coefficient, _MAX_EXPONENT))
        spread = (odds / (max(central, 0) + odds or 1)) ** 2 * math.expm1(min(gamma**2, _MAX_EXPONENT))
        unevenness.append(min(1 + spread, _MAX_UNEVENNESS))
    return [ArmNoise(share=variances[arm] / sum(variances), unevenness=unevenness[arm]) for arm in (0, 1)]


def _compute_log_odds_coefficient(outcome: Outcome) -> float:
    """Return the coefficient of Z in the log-odds of an event."""
    assert outcome.risk is not None
    return (outcome.sd or 0.0) * (outcome.confounding or 0.0) / (outcome.risk * (1 - outcome.risk))


def _split_squared_weight(treatment: Treatment, estimand: Estimand, arm: int) -> tuple[float, float]:
    """Return the central part and the tail part of the mean squared weight of `arm`.

    The first lies among the target's rows. The second is the mean odds against the arm, and lies about
    Z = gamma for the controls and Z = −gamma for the treated, where few rows of the arm represent many.
    """
    shares = [_check_scalar(share) for share in treatment.arm_shares]
    if arm not in estimand.reweighted_arms:
        return shares[arm], 0.0
    exponent = _check_scalar(treatment.gamma**2 / 2 + (1 - 2 * arm) * treatment.intercept)
    return 1.0 if arm in estimand.target else -shares[1 - arm], math.exp(min(exponent, _MAX_EXPONENT))


def _compute_weighted_variance(
    treatment: Treatment, estimand: Estimand, arm: int, risk: float, coefficient: float
) -> float:
    """Average risk·(1 − risk) by the squared weights of `arm`, given Z's log-odds `coefficient`."""
    at_target = risk * (1 - risk)
    if not coefficient or arm not in estimand.reweighted_arms:
        return at_target
    central, tail = _split_squared_weight(treatment, estimand, arm)
    tail_share = tail / (central + tail)
    distance = (1 - 2 * arm) * _check_scalar(treatment.gamma) - _compute_target_mean(treatment, estimand)
    if tail_share > 1:  # the central part is negative, so all the weight is put at their joint centre
        tail_share, distance = 1.0, tail_share * distance
    shift = min(max(coefficient * distance, -_MAX_LOG_ODDS_SHIFT), _MAX_LOG_ODDS_SHIFT)
    odds = risk / (1 - risk) * math.exp(shift)
    return (1 - tail_share) * at_target + tail_share * odds / (1 + odds) ** 2


def _compute_target_mean(treatment: Treatment, estimand: Estimand) -> float:
    """Return the mean of Z over the target. By Stein's lemma, 𝔼[Z·A] is gamma times the mean of π(1 − π)."""
    gamma, intercept = _check_scalar(treatment.gamma), _check_scalar(treatment.intercept)
    covariance = gamma * integrate_logistic(np.array([[intercept]]), np.array([gamma]))[1].item()
    target_share = estimand.sum_over_target(treatment.arm_shares)
    return _check_scalar(estimand.sum_over_target([-covariance, covariance]) / target_share)


def _check_scalar(value: FloatOrArray) -> float:
    if np.size(value) > 1:
        raise InputError(
            "With `risk` and `confounding` the noise changes with `gamma`, so that cannot be an array.",
            [WayOut("curve, which takes its values one at a time")],
        )
    return float(np.ravel(value)[0])
