"""Data sets drawn from a design (docs/reference/theory.md, "Model")."""

import math
from collections.abc import Callable
from dataclasses import dataclass, replace

import numpy as np
from numpy.typing import NDArray

from aipw_theory.estimator.sample import Sample, compute_cell_sizes
from aipw_theory.exceptions import InputError
from aipw_theory.model.covariates import build_covariate_basis, build_sparse_indices
from aipw_theory.model.design import UNCORRELATED, Design, UnresolvedDesign
from aipw_theory.numerics.logistic_integrals import expit
from aipw_theory.utils.arrays import Array, Index

_PAIRS_PER_CHUNK = 16_384  # so that the work stays in the cache
_ALLELE_FREQUENCY_RANGE = 0.25, 0.75  # as in the paper
_DEFAULT_CONFOUNDING = 0.5  # where least squares makes it irrelevant; nonzero, so that a bug would show
_MAX_SIGNAL_TO_NOISE = 1e4  # where least squares cancels the signal, and a larger one only adds rounding


@dataclass(frozen=True)
class CovariateDistribution:
    """Independent covariates of mean 0 and variance 1. Both functions take an array of shape (p, ...)."""

    fill: Callable[[np.random.Generator, Array], None]
    characteristic: Callable[[Array], Array | NDArray[np.complex128]]  # 𝔼[exp(i·t·x)]


@dataclass(frozen=True, kw_only=True)
class SimulatedData:
    """A sample, with the quantities that only a simulation knows."""

    sample: Sample
    cells: Index  # a random partition
    confounder: Array  # Z
    propensity: Array  # the treatment's mean given the covariates
    noise: Array
    noise_sd: Array
    truth: float


class DataGenerator:
    """The parameters that all data sets of a resolved `design` share. The design must have an n."""

    def __init__(self, design: Design, covariates: str = "gaussian") -> None:
        assert design.n is not None
        self.design, self.covariates = design, covariates
        self.n, self.p = design.n, compute_covariate_count(design)
        population, estimator = design.population, design.estimator
        treatment = population.treatment
        outcome = population.outcome
        is_penalised = estimator.outcome.penalty.is_active

        noise_scale = max(outcome.sigma0, outcome.sigma1, float(design.effect_sd))
        sd = noise_scale if outcome.sd is None else outcome.sd
        sd = sd if is_penalised else min(sd, _MAX_SIGNAL_TO_NOISE * noise_scale)
        confounding = _DEFAULT_CONFOUNDING if outcome.confounding is None else outcome.confounding
        self.confounded_sd = sd * confounding  # the outcome's coefficient on Z
        self.unconfounded_sd = sd * math.sqrt(1 - confounding**2)  # and on z₁
        self.outcome_scale = max(noise_scale, math.hypot(self.confounded_sd, self.unconfounded_sd))
        # Where the error does not depend on the effect, including it would only add rounding.
        self.effect = outcome.effect if estimator.score.depends_on_effect else 0.0
        self.treatment_centre = 0.0 if treatment.is_continuous else 0.5  # where z₂ does not move the outcome

        self.basis = build_covariate_basis(population.spectrum, self.p)
        # Only a lasso depends on which covariates have the nonzero coefficients.
        self.sparse = None
        if estimator.has_lasso and (sparsity := population.sparsity):
            self.sparse = build_sparse_indices(
                population.spectrum, sparsity, population.indices_used, self.basis
            )
        self.is_gaussian = covariates == "gaussian"
        # If all directions are alike, Z can be the first covariate.
        self.is_isotropic = self.is_gaussian and not (self.sparse or population.spectrum.is_heterogeneous)
        if self.sparse:
            uncorrelated = build_covariate_basis(UNCORRELATED, self.p)
            self.basis = replace(uncorrelated, treatment=self.sparse.directions[0])
        elif self.is_isotropic:
            self.basis = replace(self.basis, treatment=np.eye(1, self.p)[0])

        # Whether the fits can leave some of the treatment's index in the estimate.
        has_outcome_error = is_penalised and (self.confounded_sd or self.sparse)
        self.is_biased = bool(has_outcome_error or (self.effect and not estimator.balanced))
        self.target_mean = np.zeros(self.p)  # of the standardised covariates, over the estimand's rows
        if len(target := estimator.estimand.target) == 1:
            sign = 2 * target[0] - 1  # the controls are the treated of the opposite log-odds
            intercept = sign * float(treatment.intercept)
            coefficients = sign * treatment.gamma * self.basis.treatment
            self.target_mean = _compute_treated_mean(COVARIATES[covariates], intercept, coefficients)


def compute_covariate_count(design: UnresolvedDesign) -> int:
    """Round `design.p_over_n` times `design.n` to a number of covariates."""
    assert design.n is not None
    if (p := round(float(design.p_over_n) * design.n)) < 1:
        raise InputError(
            f"p/n = {design.p_over_n:.3g} gives no covariate at n = {design.n:,}. Raise `n`, or give `p`."
        )
    return p


def draw_data(generator: DataGenerator, rng: np.random.Generator) -> SimulatedData:
    """Draw one data set. Unless they are sparse, the outcome's coefficients get new random directions."""
    design, n, basis, sparse = generator.design, generator.n, generator.basis, generator.sparse
    model, outcome = design.population.treatment, design.population.outcome
    sizes = compute_cell_sizes(design.estimator.scheme.cells, n)
    cells, columns = np.repeat(np.arange(len(sizes)), sizes), np.empty((generator.p + 1, n))
    columns[0] = 1
    COVARIATES[generator.covariates].fill(rng, columns[1 + generator.is_isotropic :])
    z = rng.standard_normal(n) if generator.is_isotropic else basis.treatment @ columns[1:]
    if model.sd is None:
        propensity = expit(model.intercept + model.gamma * z)
        treated = rng.random(n) < propensity
        treatment = treated.astype(float)
    else:
        propensity, treated = model.gamma * z, np.zeros(n, dtype=bool)
        treatment = propensity + model.sd * rng.standard_normal(n)
    if generator.is_isotropic:
        # The other covariates are independent of treatment, so sorting these saves the estimator a copy.
        order = treated.argsort(kind="stable")
        cells, z, propensity = cells[order], z[order], propensity[order]
        treated, treatment = treated[order], treatment[order]
        columns[1] = z
    directions = sparse.directions[1:] if sparse else np.array(basis.draw_directions(rng))
    z1, z2 = directions @ columns[1:]
    noise_sd = np.where(treated, outcome.sigma1, outcome.sigma0)
    noise = noise_sd * rng.standard_normal(n)
    y = generator.confounded_sd * z + generator.unconfounded_sd * z1 + noise
    y += (treatment - generator.treatment_centre) * design.effect_sd * z2 + generator.effect * treatment
    if (basis.scales != 1).any():
        columns[1:] *= basis.scales[:, None]
    if sparse and sparse.mixing is not None:
        columns[1:] = sparse.mixing @ columns[1:]
    continuous = treatment if model.sd else None
    return SimulatedData(
        sample=Sample(columns=columns, treated=treated, outcome=y, continuous_treatment=continuous),
        cells=cells,
        confounder=z,
        propensity=propensity,
        noise=noise,
        noise_sd=noise_sd,
        truth=generator.effect + float(design.effect_sd * (directions[1] @ generator.target_mean)),
    )


def _compute_treated_mean(
    distribution: CovariateDistribution, intercept: float, coefficients: Array
) -> Array:
    """Return 𝔼[x | A = 1] for log-odds intercept + coefficients·x, by s(t) = ½ + ∫₀ sin(ωt)/sinh(πω) dω."""
    step, delta = 2 * math.pi / (abs(intercept) + 9 * float(np.linalg.norm(coefficients)) + 40), 1e-5
    frequencies, characteristic = np.arange(step / 2, 9, step), distribution.characteristic
    t = np.outer(coefficients, frequencies)
    factors = characteristic(t) + 1e-150
    derivatives = (characteristic(t + delta) - characteristic(t - delta)) / (2j * delta)
    joint = np.exp(1j * intercept * frequencies) * factors.prod(axis=0)
    weights = step / np.sinh(math.pi * frequencies)
    return (joint * derivatives / factors).imag @ weights / (0.5 + joint.imag @ weights)


def _fill_gaussian(rng: np.random.Generator, out: Array) -> None:
    """Apply the Box–Muller transform in single precision, whose sine and logarithm NumPy vectorises.

    It is about three times as fast as NumPy's own normals, and reaches 6.7 standard deviations.
    """
    flat = out.reshape(-1, copy=False)
    for start in range(0, len(flat), 2 * _PAIRS_PER_CHUNK):
        chunk = flat[start : start + 2 * _PAIRS_PER_CHUNK]
        cosines, sines = (len(chunk) + 1) // 2, len(chunk) // 2
        bits = rng.bit_generator.random_raw(cosines).view(np.uint32)
        radius, angle = bits.astype(np.float32).reshape(2, -1)
        radius = np.sqrt(-2 * np.log((radius + 0.5) * 2.0**-32))
        angle *= 2.0**-31 * math.pi
        chunk[:cosines] = radius * np.cos(angle)
        chunk[cosines:] = radius[:sines] * np.sin(angle[:sines])


def _fill_uniform(rng: np.random.Generator, out: Array) -> None:
    rng.random(out=out)
    out -= 0.5
    out *= math.sqrt(12)


def _fill_genotypes(rng: np.random.Generator, out: Array) -> None:
    """Write standardised allele counts in {0, 1, 2}."""
    for column, frequency in zip(out, np.linspace(*_ALLELE_FREQUENCY_RANGE, len(out)), strict=True):
        uniform = rng.random(len(column))
        count = (uniform < frequency**2).astype(float) + (uniform < 1 - (1 - frequency) ** 2)
        column[:] = (count - 2 * frequency) / math.sqrt(2 * frequency * (1 - frequency))


def _compute_genotype_characteristic(t: Array) -> NDArray[np.complex128]:
    frequency = np.linspace(*_ALLELE_FREQUENCY_RANGE, len(t))[:, None]
    phase = 1j * t / np.sqrt(2 * frequency * (1 - frequency))
    allele = (1 - frequency + frequency * np.exp(phase)) * np.exp(-frequency * phase)
    return allele * allele


COVARIATES = {
    "gaussian": CovariateDistribution(_fill_gaussian, lambda t: np.exp(-t * t / 2)),
    "uniform": CovariateDistribution(_fill_uniform, lambda t: np.sinc(t * math.sqrt(3) / math.pi)),
    "genotype": CovariateDistribution(_fill_genotypes, _compute_genotype_characteristic),
}
