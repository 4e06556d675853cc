"""Gaussian means of the logistic function s."""

import math

import numpy as np

from aipw_theory.numerics.quadrature import FINE, Singularities, build_normal_rule, iter_blocks, use_precision
from aipw_theory.utils.arrays import Array, FloatOrArray, compute_powers


def expit(x: Array) -> Array:
    """Return s(x), with full relative precision in the lower tail, faster than SciPy on large arrays."""
    return _apply_reflected_expit(-x)


def locate_logistic_poles(mean: FloatOrArray, slope: FloatOrArray, blur: FloatOrArray = 0.0) -> Singularities:
    """Return the singularities in t of 𝔼[s(mean + slope·t + blur·ξ)]. The poles of s are at ±iπ."""
    return Singularities(mean=mean, slope=slope, locations=(0.0,), distance=math.pi, blur=blur)


def locate_logistic_tail(mean: Array, slope: Array, blur: Array) -> Singularities:
    """Extend `locate_logistic_poles` to the lower tail, Gaussian down to −blur², which weights magnify."""
    locations = [step * (blur * blur / -3) for step in range(4)]
    return Singularities(mean=mean, slope=slope, locations=locations, distance=math.pi, blur=blur)


def integrate_logistic(mean: Array, sd: Array, above: FloatOrArray = 0.0) -> Array:
    """Return 𝔼[s], 𝔼[s'] and 𝔼[s''] at mean + sd·ξ, stacked on a new first axis.

    `mean` has one more axis than `sd`, its last. `above` widens the range of ξ upwards.
    """
    means = np.empty((3, *mean.shape))
    for rows in iter_blocks(mean.shape, few_nodes=len(sd) < 2 or bool(sd.max() < 2)):
        centre, spread = mean[rows], sd[rows][..., None]
        rule = build_normal_rule([locate_logistic_poles(centre, spread)], above=above)
        s = _apply_reflected_expit(spread[..., None] * -rule.nodes - centre[..., None])
        means[0, rows] = rule.mean(s)
        slope = s - s * s
        means[1, rows] = rule.mean(slope)
        slope *= s
        means[2, rows] = rule.mean(slope)
    means[2] = means[1] - 2 * means[2]
    return means


def integrate_log_logistic(mean: Array, sd: Array) -> tuple[Array, Array, Array]:
    """Return log 𝔼[s], 𝔼[s']/𝔼[s] and 𝔼[s'']/𝔼[s] at mean + sd·ξ, accurately however far into the tail.

    Since s(x) = eˣ·s(−x), the far tail is a closed-form factor times a mean that is not small.
    """
    variance = (sd * sd)[..., None]
    log_factor = np.minimum(mean + variance / 2, 0.0)
    reflected = log_factor < 0
    centre = np.where(reflected, -mean - variance, mean)
    value, slope, curvature = integrate_logistic(centre, sd, sd.max() / 2)
    slope /= value
    curvature /= value
    curvature += reflected * (1 - 2 * slope)
    return log_factor + np.log(value), np.where(reflected, 1 - slope, slope), curvature


def compute_logistic_moments(mean: Array, sd: Array, centre: Array, scale: Array, count: int) -> Array:
    """Return 𝔼[s·Xᵏ]/𝔼[s] at mean + sd·ξ for X = centre + scale·ξ, with k < `count` on a new last axis.

    `mean` and `centre` have one more axis than `sd` and `scale`. The far tail is reflected, as above.
    """
    sd, scale = sd[..., None], scale[..., None]
    reflected = mean + sd * sd / 2 < 0
    mean = np.where(reflected, -mean - sd * sd, mean)
    rule = build_normal_rule([locate_logistic_poles(mean, sd)], above=sd.max() / 2)
    weights = _apply_reflected_expit(sd[..., None] * -rule.nodes - mean[..., None]) * rule.weights
    centre, scale = centre + reflected * (scale * sd), np.where(reflected, -scale, scale)
    moments = np.vecdot(compute_powers(centre[..., None] + scale[..., None] * rule.nodes, count), weights)
    return np.moveaxis(moments / moments[0], 0, -1)


@use_precision(FINE)  # a rare arm's share fixes the least-squares threshold, which magnifies its error
def compute_treated_share(intercept: FloatOrArray, gamma: FloatOrArray) -> Array:
    """Return P(A = 1) = 𝔼[s(intercept + gamma·Z)]."""
    intercept, gamma = np.broadcast_arrays(intercept, gamma)
    return integrate_logistic(intercept.reshape(-1, 1), gamma.ravel())[0].reshape(gamma.shape)


@use_precision(FINE)
def solve_intercept(share: float, gamma: FloatOrArray) -> Array:
    """Return the intercept that gives P(A = 1) = `share`, in the shape of `gamma`."""
    sd = np.ravel(gamma)
    if share == 0.5 or not sd.size:
        return np.zeros(np.shape(gamma))
    rare = min(share, 1 - share)
    intercept = (math.log(rare / (1 - rare)) * np.sqrt(1 + 0.25 * sd * sd))[:, None]
    # The log of the share is concave in the intercept, so Newton's method converges from anywhere.
    for _ in range(50):
        log_share, slope, _ = integrate_log_logistic(intercept, sd)
        step = (math.log(rare) - log_share) / slope
        intercept += step
        if np.abs(step).max() < 1e-8:  # the error left is about its square
            break
    return intercept.reshape(np.shape(gamma)) * (1 if share < 0.5 else -1)


def _apply_reflected_expit(x: Array) -> Array:
    """Overwrite `x` with s(−x), and return it."""
    np.exp(np.minimum(x, 700.0, out=x), out=x)  # exp overflows at 710
    x += 1.0
    return np.reciprocal(x, out=x)
