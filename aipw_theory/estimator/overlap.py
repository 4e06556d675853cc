"""Overlap diagnostics: whether each arm has rows like the target rows that it is reweighted to."""

from dataclasses import dataclass

import numpy as np

from aipw_theory.estimator.cross_fit import compute_arm_probabilities, mark_target_rows
from aipw_theory.estimator.sample import Sample
from aipw_theory.model.estimator import Estimand
from aipw_theory.utils.arrays import Array, Mask

MAX_CLIPPED_SHARE = 0.5  # above it, most of the target relies on the outcome model alone
# An arm's range may end by chance. Its end is a positivity violation if the rate just before it predicts this
# many of its rows beyond it, and as many again for each outlier there. A logistic tail predicts 2 or 3.
_MIN_EXPECTED_ROWS = 15
_MAX_OUTLIERS = 4  # as when a fitted step lies a few rows from the true one
_TYPICAL_TAIL_ROWS = 5  # that the arm's overall rate predicts beyond its range, when overlap is good


@dataclass(frozen=True, kw_only=True)
class Overlap:
    """Shares of the target's rows. The arrays have an entry for each arm."""

    clip: float
    clipped_share: float  # whose probability of a reweighted arm is below the automatic clip
    unmatched: Array  # beyond every row of the arm, in the order of the propensity
    positivity_violation: Array  # beyond a boundary that only a few outliers of the arm cross
    sharpness: Array  # of that boundary: from 1 where it is just significant, to 2 where it is certain
    extrapolated: Array  # the larger of those two shares, minus the share that any sample leaves in its tails


def measure_overlap(sample: Sample, log_odds: Array, ordering: Array, estimand: Estimand) -> Overlap:
    """Assess the clip on `log_odds`, and the arms' ranges on the rows sorted by `ordering`."""
    shares = sample.sample_weight * mark_target_rows(sample.treated, estimand) * _mark_assessed_rows(sample)
    shares /= shares.sum()
    treated_share = np.average(sample.treated, weights=sample.sample_weight)
    clip = float(estimand.compute_auto_clip(treated_share, len(shares)))
    is_clipped = compute_arm_probabilities(log_odds)[list(estimand.reweighted_arms)].min(axis=0) < clip
    unmatched, typical, violation, sharpness = np.zeros((4, 2))
    design_effect = _compute_design_effect(sample)
    for arm in estimand.reweighted_arms:
        keys = ordering if arm else -ordering
        order = keys.argsort()
        keys = keys[order]
        in_arm = sample.treated[order] == arm
        cumulative = np.append(0, shares[order].cumsum())
        ends = keys.searchsorted(keys[in_arm][: _MAX_OUTLIERS + 1]).tolist()  # no tied row is beyond another
        unmatched[arm] = cumulative[ends[0]]
        typical[arm] = _TYPICAL_TAIL_ROWS * design_effect / min(in_arm.sum(), np.count_nonzero(shares))
        for outlier_count, end in enumerate(ends):
            last_key = keys[min(end + max(end // 3, _MIN_EXPECTED_ROWS), len(order) - 1)]
            rate = in_arm[end : keys.searchsorted(last_key, "right")].mean()
            evidence = min(rate * end / (_MIN_EXPECTED_ROWS * (1 + outlier_count) * design_effect), 2)
            if evidence > 1 and cumulative[end] * evidence > violation[arm] * sharpness[arm]:
                violation[arm], sharpness[arm] = cumulative[end], evidence
    return Overlap(
        clip=clip,
        clipped_share=float(shares @ is_clipped),
        unmatched=unmatched,
        positivity_violation=violation,
        sharpness=sharpness,
        extrapolated=np.maximum(np.maximum(unmatched, violation) - typical, 0),
    )


def _mark_assessed_rows(sample: Sample) -> Mask | bool:
    """Exclude clusters with a fixed effect and one arm (never-adopters), which take the others' effect."""
    if sample.clusters is None or not sample.has_cluster_fixed_effects:
        return True
    treated_counts = np.bincount(sample.clusters, sample.treated)
    has_both_arms = (treated_counts > 0) & (treated_counts < np.bincount(sample.clusters))
    return has_both_arms[sample.clusters] if has_both_arms.any() else True


def _compute_design_effect(sample: Sample) -> float:
    """Return the number of rows that count as one, given the treatment's correlation within clusters."""
    if sample.clusters is None:
        return 1.0
    centred = sample.treated - sample.treated.mean()
    return max(float(np.sum(np.bincount(sample.clusters, centred) ** 2) / (centred @ centred)), 1.0)
