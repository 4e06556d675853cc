import numpy as np

from benchmarks.studies.base import EFFECT, Case, draw_study


def make_study(seed=0, n=600, p=8, **options):
    return draw_study(np.random.default_rng(seed), n, p, **options)


def make_discontinuous_study():
    """Draw a study whose outcome no feature fits, so that boosted trees are kept."""
    table = make_study(2, 3000, 3)
    return table.assign(y=table.y + 3 * np.sign(np.sin(9 * table.x0)) + 3 * np.sign(np.sin(9 * table.x1)))


def estimate(table, **options):
    return Case(table, EFFECT).estimate(**options)


def make_case(draw, seed=0, **options):
    return draw(np.random.default_rng(seed), **options)


def flatten_report(result):
    return " ".join(str(result).split())


def is_near(result, truth):
    """Test whether `truth` is within 1.5 times the interval, which fails about once in 300 runs."""
    low, high = np.array(result.ci) - result.ate
    return 1.5 * low <= truth - result.ate <= 1.5 * high
