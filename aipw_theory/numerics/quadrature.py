"""Rules for 𝔼[f(t)] over a standard normal t, sized from where f stops being smooth.

The caller lists the singularities of f: how far the complex ones lie from the real line, and where it
has kinks. Those fix the error of each rule in advance, so a rule is as fine as its design needs:

- The Gauss–Hermite rule errs by a high derivative, which is tiny when every singularity is far away.
- The trapezoid rule with step h errs by the Fourier transform of the integrand at 2π/h.
- A Gauss–Legendre panel errs by a power of its length over its distance to the nearest singularity.

The first is the cheapest for gentle integrands; the last copes with kinks and with widely different scales.
"""

import math
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass
from functools import lru_cache

import numpy as np

from aipw_theory.utils.arrays import Array, FloatOrArray

_LOG_ROOT_TWO_PI = 0.5 * math.log(2 * math.pi)
_MAX_PANEL_LENGTH = 4.0  # 16 nodes give the normal density to rounding over this length, but 1e-13 over 6
_MAX_TRAPEZOID_NODES = 220  # past this, panels need fewer
_BLUR_WIDTHS = 1.6  # a Gaussian blur of sd σ is as smooth as a pole at this many σ
_NEGLIGIBLE_BLUR = 1e-7  # the error of ignoring a blur is its square
_BLOCK_POINTS = 4096  # with some tens of nodes for each, an array is about a megabyte
_MAX_SHARED_NODE_RATIO = 4  # times those about one centre; past it the extra weights cost what sharing saves

_BASE_POINT_COUNT = 20  # with three more for each node, they give a truncated normal's moments to 1e-7
_LOG_RANGE = 24.0  # an interval is followed until the density has fallen by this much
_MAX_ENDPOINT = 30.0  # in sds; the square of the density there is still a float
_MIN_WIDTH = 1e-12  # so that an empty interval has nodes, of no weight


@dataclass(frozen=True, kw_only=True)
class Precision:
    """The accuracy of the rules."""

    decay: float  # the target error is exp(−decay)
    order: int  # the nodes in a panel

    @property
    def reach(self) -> float:
        """The t beyond which the normal density is below the target error."""
        return math.sqrt(2 * self.decay)


ROUGH = Precision(decay=18.0, order=8)  # for the first steps of an iteration
STANDARD = Precision(decay=32.0, order=16)  # an error of 1e-14
FINE = Precision(decay=60.0, order=30)  # for sensitive roots, and to check the standard one
current_precision = ContextVar("precision", default=STANDARD)


@dataclass(frozen=True, kw_only=True)
class Singularities:
    """A factor 𝔼[F(mean + slope·t + blur·ξ)] of the integrand.

    F is analytic but for singularities at `locations` ± i·`distance`. A distance of 0 makes them kinks.
    """

    mean: FloatOrArray
    slope: FloatOrArray
    locations: Sequence[FloatOrArray]
    distance: float
    blur: FloatOrArray = 0.0


@dataclass(frozen=True, kw_only=True)
class QuadratureRule:
    """Nodes and weights along the last axis. The weights include the normal density."""

    nodes: Array
    weights: Array
    log_weights: Array
    spacing: float = 0.0  # of the nodes, if they are evenly spaced

    def mean(self, values: Array) -> Array:
        """Integrate `values`, which have the nodes on their last axis."""
        return values @ self.weights if self.weights.ndim == 1 else np.vecdot(values, self.weights)


@contextmanager
def use_precision(target: Precision) -> Iterator[None]:
    """Give every rule the `target` precision within the block."""
    token = current_precision.set(target)
    try:
        yield
    finally:
        current_precision.reset(token)


def build_normal_rule(
    factors: Sequence[Singularities],
    below: FloatOrArray = 0.0,
    above: FloatOrArray = 0.0,
    *,
    even: bool = False,
    pooled: bool = False,
) -> QuadratureRule:
    """Return a rule for the product of `factors`, for all their broadcast entries at once.

    `below` and `above` widen the range, for integrands whose growth moves the mass of the Gaussian. `even`
    requires nodes that all entries share. With `pooled`, the entries along the last axis share theirs.
    """
    target = current_precision.get()
    reach, twice_decay = target.reach, 2 * target.decay
    below, above = _get_max(below), _get_max(above)
    low, high = -reach - below, reach + above
    # The squared frequency beyond which the integrand's Fourier transform is under the target error.
    bandwidth = twice_decay
    for factor in factors:
        slope, blur, distance = _to_scalar(factor.slope), _to_scalar(factor.blur), factor.distance
        falloff = distance + (distance * distance + twice_decay * blur * blur) ** 0.5 + 1e-100
        bandwidth += (twice_decay * _get_max(slope / falloff)) ** 2
    if bandwidth < 2 * twice_decay:  # smoother than the density itself. Sizes are rounded up to be cached.
        roughness = math.ceil(16 * math.sqrt(bandwidth - twice_decay)) / 16
        if count := _count_hermite_nodes(target.decay, roughness, math.ceil(16 * max(below, above)) / 16):
            return build_hermite_rule(count)
    per_unit = math.sqrt(bandwidth) / (2 * math.pi)
    if even or (high - low) * per_unit <= _MAX_TRAPEZOID_NODES * target.order / STANDARD.order:
        return _build_trapezoid_rule(math.floor(low), math.ceil(high), math.ceil(8 * per_unit) / 8)
    return _build_panel_rule(factors, low, high, target.order, pooled)


def build_shared_grid(centre: Array, sd: Array, rule: QuadratureRule) -> tuple[Array, QuadratureRule] | None:
    """Return one grid for each row of `centre`, and a rule on it, to replace an evenly spaced `rule`.

    That costs a Gaussian weight for each centre and point, and pays where the integrand costs much more. It
    is None where the centres are too far apart, on the scale of `sd`, for it to pay.
    """
    if not rule.spacing or not sd.all():
        return None
    lowest = centre.min(axis=1, keepdims=True)
    offsets = (centre - lowest) / sd
    count = len(rule.nodes) + math.ceil(float(offsets.max()) / rule.spacing)
    if count > _MAX_SHARED_NODE_RATIO * len(rule.nodes):
        return None
    points = rule.nodes[0] + rule.spacing * np.arange(count)
    nodes = points - offsets[..., None]
    log_weights = nodes * nodes
    log_weights *= -0.5
    log_weights += math.log(rule.spacing) - _LOG_ROOT_TWO_PI
    shared = QuadratureRule(nodes=nodes, weights=np.exp(log_weights), log_weights=log_weights)
    return (lowest + sd * points)[:, None], shared


@lru_cache
def build_hermite_rule(count: int) -> QuadratureRule:
    """Return the Gauss–Hermite rule. NumPy's overflows at hundreds of nodes; no `count` is over 60."""
    nodes, weights = np.polynomial.hermite_e.hermegauss(count)
    weights /= weights.sum()
    return QuadratureRule(nodes=nodes, weights=weights, log_weights=np.log(weights))


def iter_blocks(shape: tuple[int, ...], few_nodes: bool) -> Iterator[slice]:
    """Yield slices of the first axis of `shape`, so small that an added axis of nodes fits the cache."""
    step = max(1, (_BLOCK_POINTS if few_nodes else _BLOCK_POINTS // 8) // math.prod(shape[1:]))
    return (slice(start, start + step) for start in range(0, shape[0], step))


@lru_cache
def build_legendre_rule(order: int) -> tuple[Array, Array]:
    """Return the nodes and weights of Gauss–Legendre on [0, 1]."""
    nodes, weights = np.polynomial.legendre.leggauss(order)
    return (nodes + 1) / 2, weights / 2


def build_gauss_rule(points: Array, weights: Array, count: int) -> tuple[Array, Array]:
    """Return `count` nodes and weights that integrate degree 2·count − 1 as the weighted `points` do.

    The points lie on the last axis and should fill [−1, 1]. Stieltjes's recurrence gives the Golub–Welsch
    matrix.
    """
    total = weights.sum(axis=-1, keepdims=True)
    jacobi = np.zeros((*weights.shape[:-1], count, count))
    polynomial, lower = np.sqrt(weights / total), 0.0
    for degree in range(count):
        raised = points * polynomial
        jacobi[..., degree, degree] = centre = np.vecdot(raised, polynomial)
        if degree + 1 < count:
            raised -= centre[..., None] * polynomial + lower
            jacobi[..., degree + 1, degree] = norm = np.sqrt(np.vecdot(raised, raised))
            polynomial, lower = raised / norm[..., None], norm[..., None] * polynomial
    nodes, vectors = np.linalg.eigh(jacobi)
    return nodes, total * vectors[..., 0, :] ** 2


def build_truncated_normal_rule(low: Array, high: Array, count: int) -> tuple[Array, Array]:
    """Return the Gauss rule of the standard normal density on each [low, high], along a new last axis."""
    low, high = np.clip(low, -_MAX_ENDPOINT, _MAX_ENDPOINT), np.clip(high, -_MAX_ENDPOINT, _MAX_ENDPOINT)
    reach = np.sqrt(np.clip(0.0, low, high) ** 2 + 2 * _LOG_RANGE)
    low, high = np.maximum(low, -reach)[..., None], np.minimum(high, reach)[..., None]
    middle, half = (low + high) / 2, np.maximum(high - low, _MIN_WIDTH) / 2
    unit_nodes, unit_weights = build_legendre_rule(_BASE_POINT_COUNT + 3 * count)
    points = 2 * unit_nodes - 1
    density = np.exp(-0.5 * (middle + half * points) ** 2)
    nodes, weights = build_gauss_rule(points, unit_weights * density, count)
    return middle + half * nodes, weights * (half * math.sqrt(2 / math.pi))


def _to_scalar(value: FloatOrArray) -> FloatOrArray:
    """Return a single number as a float, whose arithmetic is ten times faster than an array's."""
    return value if isinstance(value, float) or value.size > 1 else value.item()


def _get_max(value: FloatOrArray) -> float:
    if isinstance(value, float):
        return value
    return float(value.max() if value.size > 1 else value.item())


@lru_cache(maxsize=4096)
def _count_hermite_nodes(decay: float, roughness: float, growth: float) -> int:
    """Return the node count for a spectrum of exp(−decay) at the frequency `roughness`, or 0 if large.

    n nodes err on exp(iwt) by w²ⁿ·n!/(2n)!. The bounds are for a pole, a Gaussian blur and exp(growth·t).
    """
    log_roughness, log_growth = math.log(roughness + 1e-9), math.log(growth + 1e-9)
    for n in range(1, round(0.6 * decay)):  # about the nodes of the coarsest trapezoid rule
        pole = math.lgamma(n + 1) + 2 * n * (log_roughness - math.log(decay))
        blur = n * (2 * log_roughness - math.log(4 * decay))
        exponential = math.lgamma(n + 1) - math.lgamma(2 * n + 1) + 2 * n * log_growth
        if max(pole, blur, exponential) < -decay - 2:
            return n + 2  # for a polynomial factor
    return 0


@lru_cache(maxsize=1024)
def _build_trapezoid_rule(low: int, high: int, per_unit: float) -> QuadratureRule:
    nodes = np.arange(math.ceil(low * per_unit), math.floor(high * per_unit) + 1) / per_unit
    return _apply_density(nodes, np.full(nodes.shape, 1 / per_unit), spacing=1 / per_unit)


def _build_panel_rule(
    factors: Sequence[Singularities], low: float, high: float, order: int, pooled: bool
) -> QuadratureRule:
    """Lay panels left to right, each at least its own length from every singularity, and cut at kinks."""
    centres, widths, cuts = [], [], []
    for factor in factors:
        scale, is_kink = 1 / np.maximum(factor.slope, 1e-100), factor.distance == 0
        width = np.hypot(factor.distance, _BLUR_WIDTHS * factor.blur) * scale
        # Beside a sharp kink the integrand may still grow like exp(2x), on the scale of the logistic.
        width = np.where(width < _NEGLIGIBLE_BLUR, math.pi * scale, width) if is_kink else width
        for location in factor.locations:
            centres.append((location - factor.mean) * scale)
            widths.append(width)
            cuts.append(is_kink)
    centre, width = np.split(np.array(np.broadcast_arrays(*centres, *widths)), 2)
    spread, kinks = 3 * width * width, centre[cuts]
    if pooled:
        centre, spread, kinks = (np.concatenate(np.moveaxis(x, -1, 0)) for x in (centre, spread, kinks))
    edges = [np.full(centre.shape[1:], low)]
    while (edge := edges[-1]).min() < high:
        offset = edge - centre
        root = np.sqrt(4 * offset * offset + spread)
        length = (offset + root).min(axis=0) * (2 / 3)
        end = np.minimum(edge + np.minimum(length, _MAX_PANEL_LENGTH), high)
        edges.append(np.minimum(end, np.where(kinks > edge, kinks, high).min(axis=0)) if len(kinks) else end)
    ends = np.stack(edges, axis=-1)[..., None]
    lengths = np.diff(ends, axis=-2)
    unit_nodes, unit_weights = build_legendre_rule(order)
    flat = (*centre.shape[1:], -1)
    nodes = ends[..., :-1, :] + lengths * unit_nodes
    return _apply_density(nodes.reshape(flat), (lengths * unit_weights).reshape(flat))


def _apply_density(nodes: Array, lengths: Array, spacing: float = 0.0) -> QuadratureRule:
    # Entries that finish early are padded with empty panels.
    log_weights = np.log(np.maximum(lengths, 1e-300)) - 0.5 * nodes * nodes - _LOG_ROOT_TWO_PI
    return QuadratureRule(nodes=nodes, weights=np.exp(log_weights), log_weights=log_weights, spacing=spacing)
