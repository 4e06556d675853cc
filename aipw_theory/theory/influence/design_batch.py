"""A batch of designs in the engine's units, with the laws of its treatment and its covariates."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cached_property, lru_cache

import numpy as np

from aipw_theory.exceptions import InputError, NoAnswerError, WayOut
from aipw_theory.model.design import MAX_SAMPLED_P, Population, Sparsity, UnresolvedDesign, UnsizedDesign
from aipw_theory.model.estimator import Penalty, Status
from aipw_theory.numerics.logistic_integrals import compute_logistic_moments
from aipw_theory.numerics.quadrature import (
    FINE,
    build_gauss_rule,
    build_hermite_rule,
    current_precision,
    use_precision,
)
from aipw_theory.theory.influence.scores import OUTCOME, TREATMENT, NuisanceFit
from aipw_theory.theory.state_evolution.equations import TruePropensity, build_true_propensity
from aipw_theory.theory.state_evolution.solver import SATURATING_RIDGE, solve_existence_threshold
from aipw_theory.utils.arrays import Array, Index, Mask, broadcast_flat, make_batches
lazy from aipw_theory.theory.influence.lasso_solver import LassoSolver, get_lasso_solver

MOMENT_COUNT = 5  # of Z, from the 0th: a product of two influences has degree 4
ARM_SIGNS = np.array([-1.0, 1.0])  # An arm's margin is the log-odds times its sign.
_TREATMENT_NODE_COUNT = 5  # That product has degree 8 in a continuous treatment, if the effect varies.
_MIN_NOISE_SD = 1e-9  # A noiseless arm would give its fit a residual of rounding error only.
_MAX_EFFECT = 1e4  # in sds of the noise; the variance is a difference of terms in the effect's square
_MAX_OUTCOME_SD = 1e4  # in sds of the noise, for an automatic or sampled penalty; 1e6 does not converge
_WEAK_COEFFICIENT = 0.5  # in sds of its noise; the prox of smaller ones is smooth enough to share one rule
_NEGLIGIBLE = 1e-8  # relative to the largest coefficient
_MAX_SINGLE_PRECISION_SIGNAL = 1e3  # in sds of a coordinate's noise, which rounding error must not hide


@dataclass(frozen=True, kw_only=True)
class SolverSettings:
    """The accuracy of a coordinate solver, and the searches that suit it. The defaults are quadrature's."""

    max_batch_size: float = math.inf  # in designs
    replicate_count: int = 1  # independent solves of a design, whose spread gives the Monte Carlo error
    loss_replicate_count: int = 1  # for a test loss, which is flat at its minimum
    step_tolerance: float = 1e-7  # of Newton's method; the remaining error is this times the Jacobian's
    loss_tolerance: float = 1e-12  # relative; a little over the test loss's error
    stencil_scale: float = 1.0  # of the search for a penalty of least test loss
    # That search's first lassos: (min, max, count), in sds of a coordinate's noise in the null fit.
    lasso_grid: tuple[float, float, int] = 0.6, 7.2, 8  # Past 7.2, under 1e-12 of null ones are selected.
    scan_sizes: tuple[int, int] = 9, 7  # points per axis where `tune` starts, for one penalty and for two
    search_tolerance: float = 0.0  # of the solution of `tune` or `plan`, relative
    initial_p: float = math.inf  # the largest p at which a search for p starts
    p_growth: int = 6  # the factor of its steps
    max_p: float = math.inf


_SAMPLING = SolverSettings(
    max_batch_size=1,
    replicate_count=8,
    loss_replicate_count=3,
    step_tolerance=1e-3,  # Under the Monte Carlo error, and above the lasso solver's.
    loss_tolerance=1e-5,
    stencil_scale=4.0,
    lasso_grid=(0.6, 3.2, 3),
    scan_sizes=(5, 5),
    search_tolerance=0.005,  # about the Monte Carlo error
    initial_p=100,
    p_growth=2,
    max_p=MAX_SAMPLED_P,
)


@dataclass(frozen=True, kw_only=True)
class CovariateGroups:
    """Groups of covariates with equal true coefficients and eigenvalue. Term and fit axes have length 1."""

    weight: Array  # the number of covariates over n, (design, term, fit, group)
    coefficients: Array  # of the three indices, (design, term, group, index)
    eigenvalue: Array  # (group,)


@dataclass(frozen=True, kw_only=True)
class FitPenalties:
    """Penalties of shape (design, term, fit). `threshold` is the lasso times √n, or None without a lasso."""

    ridge: Array
    threshold: Array | None


@dataclass(frozen=True, kw_only=True)
class TreatmentLaw:
    """The distribution of the treatment over its arms."""

    treatment: Array  # (design, arm)
    probability: Array  # (design, arm)
    z_moments: Array  # of Z given the arm, (design, arm, power)
    noise_variance: Array  # of the outcome, (arm,)


@dataclass(frozen=True, kw_only=True)
class DesignBatch:
    """Designs that differ only in these arrays, whose first axis is the design.

    The treatment and the outcome are each in `units` that bring its noise sd near 1.
    """

    shared: UnresolvedDesign
    units: tuple[float, float]
    p_over_n: Array
    gamma: Array
    intercept: Array
    effect_sd: Array
    nonzero: Array
    ridge: Array  # (design, model)
    lasso: Array  # (design, model), in the units of the model's own target
    treated_lasso: Array  # of the treated arm's outcome regression

    def take(self, indices: Index) -> DesignBatch:
        """Return the designs at `indices`."""
        if np.array_equal(indices, np.arange(len(self.gamma))):
            return self
        arrays = "p_over_n", "gamma", "intercept", "effect_sd", "nonzero", "ridge", "lasso", "treated_lasso"
        return replace(self, **{name: getattr(self, name)[indices] for name in arrays})

    def build_penalties(self, nuisance_fits: Sequence[NuisanceFit]) -> FitPenalties:
        """Return the penalties of `nuisance_fits`, each in the units of its target."""
        models = [fit.model for fit in nuisance_fits]
        unit_ratios = [self.units[fit.model] / self.units[fit.target] for fit in nuisance_fits]
        is_treated = [fit.arms == (1,) for fit in nuisance_fits]
        lasso = (
            np.where(is_treated, self.treated_lasso[:, None], self.lasso[:, models])[:, None] * unit_ratios
        )
        # The closed form for a ridge assumes dense coefficients, so a sampled ridge is a lasso of 0.
        ridge = self.ridge[:, None, models]
        has_threshold = lasso.any() or (self.is_sampled and ridge.any())
        threshold = lasso * self.threshold_per_lasso if has_threshold else None
        return FitPenalties(ridge=ridge, threshold=threshold)

    def split(self, indices: Index, size: int) -> list[Index]:
        """Split `indices` into batches of similar cost, of at most `size` designs or the solver's maximum."""
        size = int(min(size, self.settings.max_batch_size))
        return [indices[part] for part in make_batches(size, self.gamma[indices])]

    @property
    def is_sampled(self) -> bool:
        """Whether the batch is replicates of one design, each solved on its own Monte Carlo draws."""
        return self.shared.is_sampled

    @property
    def settings(self) -> SolverSettings:
        """The settings of the solver of these designs."""
        return get_solver_settings(self.shared)

    @property
    def p(self) -> Array:
        """The number of covariates."""
        return np.round(self.p_over_n * self.sqrt_n**2)

    @property
    def has_enough_covariates(self) -> Mask:
        """Whether p is at least the number of nonzero coefficients, where a lasso depends on that."""
        required = self.nonzero * sum(self.shared.population.indices_used) * self.shared.estimator.has_lasso
        return self.p >= required

    @property
    def sqrt_n(self) -> float:
        """√n. Without a lasso every n gives the same asymptotic values."""
        return math.sqrt(self.shared.n or 1)

    @property
    def threshold_per_lasso(self) -> float:
        """The ratio of a threshold, which acts on standardised covariates, to a lasso on the raw ones."""
        return self.sqrt_n / math.sqrt(self.shared.population.spectrum.mean)

    @property
    def effect_unit(self) -> float:
        """The unit of an effect."""
        return self.units[OUTCOME] / self.units[TREATMENT]

    @property
    def effect(self) -> float:
        """θ₀, or 0 if the estimate's error does not depend on it."""
        effect = self.shared.population.outcome.effect / self.effect_unit
        return effect if self.shared.estimator.score.depends_on_effect else 0.0

    @property
    def treatment_status(self) -> Index:
        """The `Status` of each design: whether it is valid, and its treatment fit exists."""
        estimator, spectrum = self.shared.estimator, self.shared.population.spectrum
        kappa = self.p_over_n / estimator.scheme.min_propensity_share
        strength = self.ridge[:, TREATMENT] / spectrum.mean + self.lasso[:, TREATMENT]
        if estimator.propensity.model == "logistic":
            status = estimator.propensity.compute_status(kappa, self.mle_threshold, strength)
        else:
            is_underdetermined = estimator.outcome.compute_status(kappa, self.mle_threshold, strength) > 0
            status = is_underdetermined * Status.NO_LINEAR_TREATMENT_FIT
        tuning_failed = np.isnan(self.ridge + self.lasso).any(axis=1) | np.isnan(self.treated_lasso)
        status[tuning_failed] = Status.NOT_CONVERGED
        return np.where(self.has_enough_covariates, status, Status.TOO_FEW_COVARIATES)

    @cached_property
    def truth(self) -> TruePropensity:
        """The true propensity of a binary treatment."""
        spectrum, propensity = self.shared.population.spectrum, self.shared.estimator.propensity
        return build_true_propensity(self.gamma, self.intercept, propensity.fit_intercept, spectrum)

    @cached_property
    def mle_threshold(self) -> Array:
        """The number of covariates per training row from which the treatment's fit needs a penalty."""
        is_linear = self.shared.estimator.propensity.model == "linear"
        return np.ones(len(self.gamma)) if is_linear else solve_existence_threshold(self.truth)

    @cached_property
    def arms(self) -> TreatmentLaw:
        """The two arms, or a Gauss rule for a continuous treatment that is exact for the moments used."""
        population = self.shared.population
        noise_sd = np.array([population.outcome.sigma0, population.outcome.sigma1]) / self.units[OUTCOME]
        noise_variance = np.maximum(noise_sd, _MIN_NOISE_SD) ** 2
        if population.treatment.is_continuous:
            return _build_continuous_law(self.gamma[:, None], noise_variance[0])
        return _build_binary_law(self.truth, noise_variance)

    @cached_property
    def outcome_loadings(self) -> Array:
        """The loadings of Y − θ₀A, of shape (design, arm, index)."""
        population, treatment = self.shared.population, self.arms.treatment
        sd = (population.outcome.sd or 0.0) / self.units[OUTCOME]
        confounding = population.outcome.confounding or 0.0
        loadings = np.empty((*treatment.shape, 3))
        loadings[..., :2] = sd * confounding, sd * math.sqrt(1 - confounding**2)
        if not self.shared.estimator.outcome.penalty.is_tuned:
            # Least squares cancels these loadings, so they would only add rounding error.
            loadings[..., :2] *= (self.ridge + self.lasso)[:, OUTCOME, None, None] > 0
        centred = treatment if population.treatment.is_continuous else treatment - 0.5
        loadings[..., 2] = centred * self.effect_sd[:, None]
        return loadings

    @cached_property
    def lasso_solver(self) -> LassoSolver:
        """The covariates of a sampled design, which replace `groups`."""
        population = self.shared.population
        assert population.sparsity
        sparsity, p = replace(population.sparsity, nonzero=int(self.nonzero[0])), int(self.p[0])
        is_strong = _bound_signal_to_noise(population) * self.sqrt_n > _MAX_SINGLE_PRECISION_SIGNAL
        dtype = "float64" if is_strong else "float32"
        return get_lasso_solver(
            population.spectrum, sparsity, population.indices_used, p, dtype, self.settings.replicate_count
        )

    @cached_property
    def groups(self) -> CovariateGroups:
        """Groups that give the bias to six digits."""
        if self.shared.estimator.has_lasso:
            return self._build_sparse_groups(current_precision.get().order // 2)
        # A ridge depends only on each index's share in each eigenvalue. Each index gets a third of the group.
        spectrum = self.shared.population.spectrum
        weight = self.p_over_n[:, None, None, None] * (spectrum.shares / 3).repeat(3)
        signal = (spectrum.signal_shares[:, None, None] * np.eye(3)).reshape(-1, 3)
        coefficients, eigenvalue = np.sqrt(signal / weight[:, 0, ..., None]), spectrum.eigenvalues.repeat(3)
        return CovariateGroups(weight=weight, coefficients=coefficients, eigenvalue=eigenvalue)

    @cached_property
    def coarse_groups(self) -> CovariateGroups:
        """Groups for the variance, whose integrals cost far more."""
        sparsity = self.shared.population.sparsity
        if self.shared.estimator.has_lasso and sparsity and sparsity.decay:
            return self._build_sparse_groups(current_precision.get().order // 5)
        return self.groups

    def _build_sparse_groups(self, node_count: int) -> CovariateGroups:
        """Return `node_count` groups per octave of each index's coefficients, then the null covariates."""
        population, sqrt_n = self.shared.population, self.sqrt_n
        assert population.sparsity
        weak_octave = math.floor(math.log2(_WEAK_COEFFICIENT / (sqrt_n * _bound_signal_to_noise(population))))
        sparsities = (replace(population.sparsity, nonzero=int(count)) for count in self.nonzero)
        rules = [_merge_coefficients(sparsity, weak_octave, node_count) for sparsity in sparsities]
        # Of shape (design, term, group of one index). A design with fewer groups leaves the last ones empty.
        sizes, counts = np.zeros((2, len(rules), 1, max(len(nodes) for nodes, _ in rules)))
        for design, (nodes, weights) in enumerate(rules):
            sizes[design, 0, : len(nodes)], counts[design, 0, : len(nodes)] = nodes, weights
        directions = np.eye(3)[list(population.indices_used)]
        blocks = [sizes[..., None] * direction * sqrt_n for direction in directions]
        weight = np.tile(counts / sqrt_n**2, len(directions))
        null_weight = np.maximum(self.p_over_n[:, None, None] - weight.sum(axis=-1, keepdims=True), 0)
        return CovariateGroups(
            weight=np.concatenate([weight, null_weight], axis=-1)[:, None],
            coefficients=np.concatenate([*blocks, np.zeros((len(rules), 1, 1, 3))], axis=-2),
            eigenvalue=np.full(weight.shape[-1] + 1, population.spectrum.mean),
        )


def get_solver_settings(design: UnsizedDesign) -> SolverSettings:
    """Return the settings of the solver that `design` needs."""
    return _SAMPLING if design.is_sampled else SolverSettings()


def build_design_batch(
    design: UnresolvedDesign, treatment_penalty: Penalty, outcome_penalty: Penalty
) -> DesignBatch:
    """Flatten the designs of an array call into one batch with the given penalties."""
    treatment, outcome = design.population.treatment, design.population.outcome
    if design.max_p > get_solver_settings(design).max_p:
        raise NoAnswerError(
            f"A lasso on correlated covariates takes `p` at most {MAX_SAMPLED_P:,}; got {design.max_p:,}.",
            [WayOut("fewer covariates"), WayOut("simulate, which runs the real lasso")],
            MAX_SAMPLED_P,
        )
    treatment_unit = treatment.sd or 1.0
    outcome_unit = outcome.compute_noise_scale(treatment_unit)
    max_effect = _MAX_EFFECT * outcome_unit / treatment_unit
    if design.estimator.score.depends_on_effect and abs(outcome.effect) > max_effect:
        raise InputError(
            f"`effect` is {outcome.effect:g}, and the maximum for this noise is {max_effect:g}: beyond it, "
            "rounding error dominates the variance. Check the units of the outcome and the treatment.",
            limit=max_effect,
        )
    requested, max_sd = design.estimator.outcome.penalty, _MAX_OUTCOME_SD * outcome_unit
    is_sensitive = requested.tunes_lasso or (design.is_sampled and np.any(requested.is_active))
    if is_sensitive and (outcome.sd or 0.0) > max_sd:
        raise InputError(
            f"`outcome_sd` is {outcome.sd:g}, and the maximum for this noise and penalty is {max_sd:g}: "
            "beyond it, rounding error stops the solver. Check `sigma0` and `sigma1`.",
            limit=max_sd,
        )
    gamma, effect_sd = treatment.gamma / treatment_unit, design.effect_sd * treatment_unit / outcome_unit
    ridges = treatment_penalty.ridge, outcome_penalty.ridge
    lassos = treatment_penalty.lasso / treatment_unit, outcome_penalty.lasso / outcome_unit
    numbers = design.p_over_n, gamma, treatment.intercept, effect_sd, design.population.nonzero
    flat = broadcast_flat(
        design.shape, *numbers, *ridges, *lassos, outcome_penalty.get_lasso((1,)) / outcome_unit
    )
    penalties = np.minimum(flat[5:].T, SATURATING_RIDGE)
    return DesignBatch(
        shared=design,
        units=(treatment_unit, outcome_unit),
        p_over_n=flat[0],
        gamma=flat[1],
        intercept=flat[2],
        effect_sd=flat[3],
        nonzero=flat[4],
        ridge=penalties[:, :2],
        lasso=penalties[:, 2:4],
        treated_lasso=penalties[:, 4],
    )


def _build_binary_law(truth: TruePropensity, noise_variance: Array) -> TreatmentLaw:
    gamma, margin = truth.gamma, truth.intercept[:, None] * ARM_SIGNS
    with use_precision(FINE if len(truth.signs) > 1 else current_precision.get()):  # as for `truth.shares`
        moments = compute_logistic_moments(margin, gamma, 0 * margin, np.ones(len(gamma)), MOMENT_COUNT)
    moments[:, 0, 1::2] *= -1  # The controls' margin is in −Z.
    return TreatmentLaw(
        treatment=np.zeros((len(gamma), 1)) + (ARM_SIGNS > 0),
        probability=truth.shares[:, [0, -1]],
        z_moments=moments,
        noise_variance=noise_variance,
    )


def _build_continuous_law(gamma: Array, noise_variance: float) -> TreatmentLaw:
    rule, sd = build_hermite_rule(_TREATMENT_NODE_COUNT), np.hypot(gamma, 1)
    mean, variance = gamma / sd * rule.nodes, 1 / sd**2  # of Z, given the treatment
    moments = [np.ones(mean.shape), mean]
    for power in range(1, MOMENT_COUNT - 1):
        moments.append(mean * moments[-1] + power * variance * moments[-2])
    return TreatmentLaw(
        treatment=sd * rule.nodes,
        probability=moments[0] * rule.weights,
        z_moments=np.stack(moments, axis=-1),
        noise_variance=np.full(_TREATMENT_NODE_COUNT, noise_variance),
    )


def _bound_signal_to_noise(population: Population) -> float:
    """Return an upper bound on M/√R, the signal of a unit index in sds of any fit's residual."""
    treatment, outcome = population.treatment, population.outcome
    gamma = float(np.max(treatment.gamma))
    treatment_scale = gamma + treatment.sd if treatment.sd else 1
    signal = (outcome.sd or 0.0) + (outcome.effect_scale + abs(outcome.effect)) * treatment_scale
    noise = max(min(outcome.sigma0, outcome.sigma1), _NEGLIGIBLE * signal, 1e-300)
    return max(signal / noise, gamma / treatment.sd if treatment.sd else math.sqrt(gamma) + 1, 1)


@lru_cache(maxsize=64)
def _merge_coefficients(sparsity: Sparsity, weak_octave: int, node_count: int) -> tuple[Array, Array]:
    """Return sizes and counts that represent one index's coefficients: a Gauss rule for each octave."""
    if not sparsity.decay:
        return np.array([sparsity.nonzero**-0.5]), np.array([float(sparsity.nonzero)])
    coefficients = sparsity.coefficients
    log_sizes = np.log2(np.maximum(coefficients, _NEGLIGIBLE))
    octave = np.maximum(np.floor(log_sizes), weak_octave - 1)
    sizes, counts = [], []
    for members in np.split(coefficients, np.flatnonzero(np.diff(octave)) + 1):
        centre, radius = (members[0] + members[-1]) / 2, (members[0] - members[-1]) / 2
        if len(members) <= node_count:
            nodes, weights = members, np.ones(len(members))
        elif radius < _NEGLIGIBLE * centre:
            nodes, weights = np.array([centre]), np.array([float(len(members))])
        else:
            nodes, weights = build_gauss_rule((members - centre) / radius, np.ones(len(members)), node_count)
            nodes = centre + radius * nodes
        sizes.append(nodes)
        counts.append(weights)
    return np.concatenate(sizes), np.concatenate(counts)
