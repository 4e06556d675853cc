import numpy as np
import pandas as pd
import pytest

from aipw_theory.exceptions import InputError
from aipw_theory.io.table_config import parse_table_options
from aipw_theory.preprocessing.selection import select_data


@pytest.fixture
def study():
    rng, n = np.random.default_rng(1), 120
    return pd.DataFrame(
        dict(
            age=rng.integers(25, 70, n),
            site=rng.choice(["Genève", "Malmö", "España"], n),
            x=rng.normal(size=n).round(4),
            a=rng.integers(0, 2, n),
            y=rng.normal(size=n).round(4),
        )
    )


@pytest.fixture
def read():
    """Return a function that reads every number that an estimate would use, by name."""

    def read_columns(source, **options):
        result = select_data(
            source, parse_table_options(dict(treatment="a", outcome="y") | options, ("weights", "cluster"))
        )
        encoded = result.encode_covariates(np.arange(len(result.frame)))
        values = dict(
            zip(encoded.names, encoded.matrix[1:], strict=True),
            a=result.assignment.treated,
            y=result.get_outcome(),
        )
        return {name: np.round(column.astype(float), 9).tolist() for name, column in values.items()}

    return read_columns


@pytest.fixture
def read_with_suggestion(read):
    """Return a function that reads a source with the first suggestion of its error."""

    def apply_suggestion(source, message, **options):
        with pytest.raises(InputError, match=message) as caught:
            read(source, **options)
        return read(source, **{**options, **caught.value.ways_out[0].options})

    return apply_suggestion


@pytest.fixture
def get_suggestions(read):
    """Return a function that gives the options of each suggestion in an error, by their first name."""

    def collect_options(source, message, **options):
        with pytest.raises(InputError, match=message) as caught:
            read(source, **options)
        return {
            next(iter(suggestion.options)): dict(suggestion.options)
            for suggestion in reversed(caught.value.ways_out)
        }

    return collect_options
