"""Coordinates: locations on the globe, times, and rows that are not points."""

import numpy as np
import pandas as pd
import pytest
from sklearn.metrics.pairwise import haversine_distances

from aipw_theory.exceptions import InputError
from aipw_theory.network.inputs import build_neighbourhoods

RNG = np.random.default_rng(0)
LOCATIONS = pd.DataFrame(dict(lat=RNG.uniform(-90, 90, 200), lon=RNG.uniform(-180, 180, 200)))


def compute_sizes(radius, **given):
    return build_neighbourhoods(given, radius).sizes.tolist()


@pytest.mark.parametrize("km", [0, 800, 9000, 30_000])
def test_great_circle_distance_agrees_with_scikit_learn(km):
    expected = (6371.0088 * haversine_distances(np.radians(LOCATIONS)) <= km).sum(axis=1).tolist()
    assert compute_sizes(km, coordinates=LOCATIONS.to_numpy(), distance="great-circle") == expected
    with pytest.raises(InputError, match="look like degrees") as caught:
        compute_sizes(km, table=LOCATIONS, coordinates=["lon", "lat"])
    assert compute_sizes(km, table=LOCATIONS, **caught.value.ways_out[0].options) == expected


def test_great_circle_distance_needs_a_latitude_first():
    with pytest.raises(InputError, match="latitude within"):
        compute_sizes(1, coordinates=LOCATIONS.to_numpy()[:, ::-1], distance="great-circle")


@pytest.mark.parametrize(
    "times",
    [
        np.array(["2024-01", "2024-02", "2024-03", "2024-05"], "datetime64[M]"),
        np.array([0, 31, 60, 121], "timedelta64[D]"),
        pd.Series(pd.to_timedelta([0, 31, 60, 121], "D")),
        pd.to_datetime(["2024-01", "2024-02", "2024-03", "2024-05"]).tz_localize("Europe/Rome"),
        pd.PeriodIndex(["2024-01", "2024-02", "2024-03", "2024-05"], freq="M"),
    ],
    ids=lambda times: str(times.dtype),
)
def test_read_points_converts_times_to_days(times):
    assert compute_sizes(30, coordinates=times) == [1, 2, 2, 1]


def test_read_points_excludes_total_row():
    plots = pd.DataFrame(
        dict(name=[f"p{i}" for i in range(200)], east=LOCATIONS.lon + 200, north=LOCATIONS.lat + 100)
    )
    totals = pd.concat([plots, plots.sum().to_frame().T.assign(name="Total")]).infer_objects()
    given = dict(coordinates=["east", "north"])
    assert compute_sizes(20, table=totals, **given) == compute_sizes(20, table=plots, **given)
    for unsure in (totals.drop(columns="name"), plots.replace("p199", "Total")):
        with pytest.raises(InputError, match="looks like totals"):
            compute_sizes(20, table=unsure, **given)
