"""Number formatting that reports share."""

import math

import pytest

from aipw_theory.utils.formatting import format_percent


@pytest.mark.parametrize("share", [799 / 2000, 801 / 2000, 0.0005, 0.9495])
def test_format_percent_of_a_tie_does_not_depend_on_the_last_bit(share):
    assert (
        format_percent(math.nextafter(share, 0))
        == format_percent(share)
        == format_percent(math.nextafter(share, 1))
    )
