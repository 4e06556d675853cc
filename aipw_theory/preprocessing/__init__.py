"""Convert a table to arrays. Needs the `data` extra."""

from aipw_theory.exceptions import import_extra

import_extra("pandas", "data")
