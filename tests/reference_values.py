"""The reference figures. Each file names its source and its accuracy."""

import json
from pathlib import Path


def _load_reference(name):
    return json.loads((Path(__file__).parent / "reference" / f"{name}.json").read_text("utf-8"))


PUBLISHED, LIMITS, SIMULATED, EXTENSIONS = map(
    _load_reference, ("published", "limits", "simulated", "extensions")
)
INFLUENCE = _load_reference("influence")
CORRELATED_LASSO = _load_reference("correlated_lasso")
