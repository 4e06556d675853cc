"""The variance of cross-fit AIPW when covariates are a sizeable share of the sample."""

# Each name loads on first use, so that a command imports only what it runs.
lazy from aipw_theory import dependent, plots
lazy from aipw_theory.api.data import audit, calibrate, estimate
lazy from aipw_theory.api.plan import plan
lazy from aipw_theory.api.planning import compare, curve, phase_diagram, tune
lazy from aipw_theory.api.theory import fixed_point, simulate, threshold, variance
lazy from aipw_theory.exceptions import AipwTheoryError, InputError, MissingExtraError, NoAnswerError, WayOut
lazy from aipw_theory.inference.audit.audit import Audit
lazy from aipw_theory.inference.calibration.calibrate import Calibration
lazy from aipw_theory.inference.estimate import Estimate
lazy from aipw_theory.model.scheme import Scheme, Term
lazy from aipw_theory.planning.compare import Comparison, SchemeRow
lazy from aipw_theory.planning.curve import Curve, PhaseDiagram
lazy from aipw_theory.planning.plan import Plan
lazy from aipw_theory.planning.tune import Tuning
lazy from aipw_theory.results import Result
lazy from aipw_theory.simulation.simulate import Simulation
lazy from aipw_theory.theory.existence import Threshold
lazy from aipw_theory.theory.fixed_point import FixedPoint
lazy from aipw_theory.theory.variance import Variance

__version__ = "0.4.0"
__all__ = [
    "AipwTheoryError",
    "Audit",
    "Calibration",
    "Comparison",
    "Curve",
    "Estimate",
    "FixedPoint",
    "InputError",
    "MissingExtraError",
    "NoAnswerError",
    "PhaseDiagram",
    "Plan",
    "Result",
    "Scheme",
    "SchemeRow",
    "Simulation",
    "Term",
    "Threshold",
    "Tuning",
    "Variance",
    "WayOut",
    "audit",
    "calibrate",
    "compare",
    "curve",
    "dependent",
    "estimate",
    "fixed_point",
    "phase_diagram",
    "plan",
    "plots",
    "simulate",
    "threshold",
    "tune",
    "variance",
]
