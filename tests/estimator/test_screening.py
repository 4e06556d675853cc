import numpy as np
import pytest

from benchmarks.studies.base import Case, build_table, draw_treatment, measure_coverage


def draw_nonlinear_effect(rng):
    x = rng.standard_normal((20, 1000))
    a = draw_treatment(rng, x[0] - 1)
    return Case(build_table(x, a, x[0] + a * (x[0] ** 2 + x[1]) + rng.standard_normal(1000)), 1)


@pytest.mark.validation
def test_screen_finds_a_term_in_the_smaller_arm_alone(pool):
    """Screened with one coefficient for both arms, this has a bias of -0.1 and covers 78%."""
    result = measure_coverage(draw_nonlinear_effect, 100, pool)
    assert abs(result.bias) < 3 * result.rmse / np.sqrt(100)
    assert result.coverage >= 0.9
