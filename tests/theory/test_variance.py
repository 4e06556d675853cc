import dataclasses
import math
import pickle
from itertools import permutations, product

import numpy as np
import pytest

import aipw_theory as at
from aipw_theory.model.scheme import KFold
from aipw_theory.theory import term_pairs as layout
from tests.reference_values import LIMITS, SIMULATED

PARTS = ("variance", "own", "within_pair", "between_pair")
SCHEMES = [
    {},
    dict(scheme="cyclic"),
    dict(scheme="single-split"),
    dict(scheme="none"),
    dict(fold_sizes=(2, 3, 4)),
    dict(folds=2),
    dict(folds=7, repeats=3),
    dict(folds=4, fold_sizes=(1, 2, 2, 9)),
]


def draw_design(seed):
    rng = np.random.default_rng(seed)
    return dict(
        p_over_n=rng.uniform(0.002, 0.035),
        gamma=rng.uniform(0, 2),
        intercept=rng.uniform(-1, 1),
        sigma0=rng.uniform(0.5, 2),
        sigma1=rng.uniform(0.5, 2),
        effect_sd=rng.uniform(0, 1),
        ridge=rng.choice([0, 10 ** rng.uniform(-3, 1)]),
        clip=rng.choice([0, 0.03]),
        normalize=bool(rng.integers(2)),
        **SCHEMES[seed % len(SCHEMES)],
    )


def list_metrics(result):
    return [*(getattr(result, name) for name in PARTS), result.plug_in_variance, *result.imbalance]


def build_custom_k_fold(sizes):
    rest = [[c for c in range(len(sizes)) if c != j] for j in range(len(sizes))]
    return at.Scheme(
        sizes, [at.Term(rest[j], rest[j], [j], size / sum(sizes)) for j, size in enumerate(sizes)]
    )


@pytest.mark.parametrize("case", LIMITS["cases"], ids=lambda case: str(case["design"]))
def test_variance_equals_the_reference(case):
    # The clipped cases are good to their own rtol only; test_mpmath.py holds clipping to 11 digits.
    result, tolerance = at.variance(**case["design"]), case["rtol"] if "clip" in case["design"] else 1e-11
    for name in (*PARTS, "classical_variance", "plug_in_variance"):
        if name in case:
            assert getattr(result, name) == pytest.approx(case[name], abs=tolerance * case["variance"]), name
    assert result.imbalance == pytest.approx(
        case["imbalance"], rel=10 * tolerance if tolerance < 1e-9 else tolerance
    )


@pytest.mark.parametrize("case", SIMULATED["cases"], ids=lambda case: str(case["design"]))
def test_variance_matches_the_extrapolated_reference_simulations(case):
    limit, (small, large) = at.variance(**case["design"]).variance, case["simulated"]
    assert limit == pytest.approx(case["limit"], abs=1e-4, rel=2e-5)
    error = math.hypot(4 * large["std_error"], small["std_error"]) / 3
    assert abs((4 * large["variance"] - small["variance"]) / 3 - limit) < 2 * error


def test_variance_reproduces_the_papers_design():
    """Folds of 3,333, 3,333 and 3,334, with e² = 0.016 in the paper's symbols."""
    sd = math.sqrt(0.016 / 0.07 / 1.6)
    result = at.variance(
        n=10_000, p=700, gamma=0.1, fold_sizes=(3333, 3333, 3334), sigma0_beta=sd, sigma1_beta=sd, rho01=0.2
    )
    assert result.variance == pytest.approx(29.205147, abs=1e-6)
    assert result.std_error == pytest.approx(math.sqrt(result.variance / 10_000))


@pytest.mark.parametrize("seed", range(24))
def test_covariance_is_positive_definite_and_sums_to_the_variance(seed):
    result = at.variance(**draw_design(seed))
    matrix, weights = result.covariance, np.array([term.weight for term in result.terms])
    assert matrix == pytest.approx(matrix.T, rel=1e-12)
    assert np.linalg.eigvalsh(matrix).min() > 0
    assert weights @ matrix @ weights == pytest.approx(result.variance, rel=1e-12)
    assert result.own + result.within_pair + result.between_pair == pytest.approx(result.variance, rel=1e-12)
    kinds = result.between_same_propensity + result.between_same_outcome + result.between_other
    assert kinds == pytest.approx(result.between_pair, rel=1e-12)


@pytest.mark.parametrize("seed", range(16))
def test_variance_is_symmetric_in_the_arms(seed):
    design = draw_design(seed)
    mirrored = at.variance(
        **design | dict(intercept=-design["intercept"], sigma0=design["sigma1"], sigma1=design["sigma0"])
    )
    *same, control, treated = list_metrics(mirrored)
    assert list_metrics(at.variance(**design)) == pytest.approx([*same, treated, control], rel=1e-9)


@pytest.mark.parametrize("seed", range(16))
def test_variance_is_at_least_that_of_regression_adjustment(seed):
    design = draw_design(seed)
    shared = {
        name: design[name] for name in ("p_over_n", "gamma", "intercept", "sigma0", "sigma1", "effect_sd")
    }
    assert at.variance(**design).variance >= at.variance(**shared, scheme="none", ridge=math.inf).variance


def test_regression_adjustment_variance_equals_its_closed_form():
    z, weights = np.polynomial.hermite_e.hermegauss(120)
    k, floor = 0.1, 0
    for sign in (-1, 1):
        arm = weights / weights.sum() / (1 + np.exp(-sign * (0.4 + 1.2 * z)))
        moments = np.array([[arm.sum(), arm @ z], [arm @ z, arm @ z**2]])
        floor += (arm.sum() * np.linalg.inv(moments)[0, 0] - k) / (arm.sum() - k)
    assert at.variance(
        p_over_n=k, gamma=1.2, intercept=0.4, scheme="none", ridge=math.inf
    ).variance == pytest.approx(floor, rel=1e-11)


@pytest.mark.parametrize("seed", range(8))
@pytest.mark.parametrize(
    ("name", "near", "at_limit"),
    [("ridge", 1e-12, 0), ("ridge", 1e10, math.inf), ("gamma", 1e-9, 0), ("clip", 1e-14, 0)],
)
def test_variance_is_continuous_at_parameter_bounds(seed, name, near, at_limit):
    design = draw_design(seed)
    close, limit = (list_metrics(at.variance(**design | {name: value})) for value in (near, at_limit))
    assert close == pytest.approx(limit, rel=1e-6, abs=1e-8)


@pytest.mark.parametrize("scheme", SCHEMES, ids=str)
def test_inflation_tends_to_one_with_kappa(scheme):
    result = at.variance(kappa=1e-9, gamma=1, intercept=0.5, effect_sd=0.5, sigma1=2, **scheme)
    assert result.inflation == pytest.approx(1, abs=1e-6)
    assert result.plug_in_coverage == pytest.approx(0.95, abs=1e-6)
    assert max(result.imbalance) < 1e-6


@pytest.mark.parametrize("scheme", ["three-way", "k-fold"])
def test_variance_is_invariant_to_fold_order(scheme):
    design = dict(p_over_n=0.03, gamma=0.8, intercept=0.3, scheme=scheme)
    first, *others = (
        list_metrics(at.variance(**design, fold_sizes=sizes)) for sizes in permutations((2, 3, 5))
    )
    assert np.array(others) == pytest.approx(np.tile(first, (5, 1)), rel=1e-10, abs=1e-12)


@pytest.mark.parametrize("scheme", SCHEMES, ids=str)
def test_variance_array_call_equals_scalar_calls(scheme):
    ratios, gammas, ridges = [0.01, 0.04, 0.6], [0, 1.5], [0, 0.1, math.inf]
    fixed = dict(treated_share=0.4, n=2000, **scheme)
    result = at.variance(
        p_over_n=np.reshape(ratios, (3, 1, 1)), gamma=np.reshape(gammas, (2, 1)), ridge=ridges, **fixed
    )
    assert np.isnan(result.variance[2]).all()
    assert set(result.status[2].ravel()) == {"too few rows in an arm for least squares"}
    for index in product(range(2), range(2), range(3)):
        one = at.variance(p_over_n=ratios[index[0]], gamma=gammas[index[1]], ridge=ridges[index[2]], **fixed)
        assert result.covariance[index] == pytest.approx(one.covariance, rel=1e-9, abs=1e-11)
        assert result.imbalance[index] == pytest.approx(one.imbalance, abs=1e-10)
        assert result.tail_share[index] == pytest.approx(one.tail_share, rel=1e-5)


@pytest.mark.parametrize("sizes", [(1, 1), (1, 1, 1, 1, 1), (1, 2, 7), (1, 1, 30, 40)])
@pytest.mark.parametrize("clip", [0, 0.05])
def test_custom_k_fold_equals_the_preset(sizes, clip):
    design = dict(p_over_n=0.04, gamma=1, intercept=-0.4, effect_sd=0.6, clip=clip)
    preset, by_hand = (
        at.variance(**design, scheme="k-fold", fold_sizes=sizes),
        at.variance(**design, scheme=build_custom_k_fold(sizes)),
    )
    assert list_metrics(by_hand) == pytest.approx(list_metrics(preset), rel=1e-10)
    assert by_hand.covariance == pytest.approx(preset.covariance, rel=1e-9)


def test_repeats_match_the_formula_and_a_custom_scheme():
    design, sizes = dict(p_over_n=0.05, gamma=1, clip=0.05, effect_sd=0.5), np.array([0.2, 0.3, 0.5])
    one, two, many = (at.variance(**design, fold_sizes=sizes, repeats=count) for count in (1, 2, 10**6))
    across = 2 * two.variance - one.variance
    assert many.variance == pytest.approx(across + (one.variance - across) / 10**6, rel=1e-11)
    assert (two.own, two.plug_in_variance, *two.imbalance) == pytest.approx(
        (one.own / 2, one.plug_in_variance, *one.imbalance)
    )
    grid = np.arange(9).reshape(3, 3)
    folds = [
        (cells[j], np.delete(cells, j, axis=0).ravel(), sizes[j] / 2)
        for cells in (grid, grid.T)
        for j in range(3)
    ]
    crossed = at.Scheme(
        np.outer(sizes, sizes).ravel(), [(rest, rest, fold, weight) for fold, rest, weight in folds]
    )
    assert at.variance(**design, scheme=crossed).variance == pytest.approx(two.variance, rel=1e-10)


def test_fold_size_interpolation_matches_the_exact_layout():
    sizes = np.append(np.random.default_rng(0).uniform(1, 4, 30), 70).tolist()
    design = dict(p_over_n=0.03, gamma=1, effect_sd=1)
    interpolated = at.variance(**design, scheme="k-fold", fold_sizes=sizes)
    exact = at.variance(**design, scheme=build_custom_k_fold(sizes))
    assert next(layout.iter_layouts(KFold(sizes))).coarser_weights is not None
    assert list_metrics(interpolated) == pytest.approx(list_metrics(exact), rel=1e-9)
    assert interpolated.covariance == pytest.approx(exact.covariance, rel=1e-7)


def test_variance_converges_at_rate_one_over_the_fold_count():
    v250, v500, v1000 = (at.variance(p_over_n=0.07, gamma=0.5, folds=k, clip=0.01) for k in (250, 500, 1000))
    assert (v250.variance - v500.variance) / (v500.variance - v1000.variance) == pytest.approx(2, rel=0.02)
    assert v1000.covariance.shape == (1000, 1000)


def test_clipped_share_is_a_gaussian_tail():
    fit, result = at.fixed_point(kappa=0.2, gamma=1), at.variance(kappa=0.2, gamma=1, clip=0.05)
    spread = math.hypot(fit.alpha, fit.sigma * math.sqrt(0.2))
    assert result.clipped_share == pytest.approx(math.erfc(math.log(19) / spread / math.sqrt(2)), rel=1e-10)
    assert (
        at.variance(p_over_n=0.001, gamma=1, treated_share=0.01, clip=0.01, ridge=math.inf).clipped_share == 0
    )


def test_tail_share_flags_the_heavy_tailed_design_and_what_helps():
    design = dict(p_over_n=0.07, gamma=1, n=10_000)
    assert "do not trust the asymptotic variance" in " ".join(str(at.variance(**design)).split())
    for remedy in (dict(clip=0.05), dict(ridge=0.3), dict(folds=5), dict(n=10**9)):
        assert at.variance(**design | remedy).tail_share < at.variance(**design).tail_share / 3


def test_results_are_frozen_and_survive_pickling():
    result = at.variance(p_over_n=0.07, gamma=1, folds=3)
    with pytest.raises(dataclasses.FrozenInstanceError):
        result.variance = 1
    assert pickle.loads(pickle.dumps(result)) == result
    assert list(dataclasses.asdict(result)) == list(result.to_dict())


@pytest.mark.slow
def test_fold_size_interpolation_raises_if_it_does_not_converge(monkeypatch):
    monkeypatch.setattr(layout, "_INTERPOLATION_NODES", (3, 4))
    with pytest.raises(at.NoAnswerError, match="different fold sizes"):
        at.variance(p_over_n=0.2, gamma=1, scheme="k-fold", fold_sizes=np.arange(1, 21))
