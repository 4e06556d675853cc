"""Read a file or a data frame as a table of named columns. Needs the `data` extra."""

from aipw_theory.exceptions import import_extra

import_extra("pandas", "data")
