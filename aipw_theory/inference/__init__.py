"""The analysis of a table: `estimate`, `calibrate` and `audit`. It needs the `data` extra."""

from aipw_theory.exceptions import import_extra

import_extra("pandas", "data")
