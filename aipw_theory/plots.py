"""Figures. Each function draws on a matplotlib `Axes`, or on a new one, and returns it."""

lazy from aipw_theory.report.figures.data import plot_estimate, plot_qq, plot_training_size
lazy from aipw_theory.report.figures.style import save
lazy from aipw_theory.report.figures.theory import (
    plot_covariance,
    plot_curve,
    plot_decomposition,
    plot_phase_diagram,
    plot_power,
    plot_tuning,
)

__all__ = [
    "plot_covariance",
    "plot_curve",
    "plot_decomposition",
    "plot_estimate",
    "plot_phase_diagram",
    "plot_power",
    "plot_qq",
    "plot_training_size",
    "plot_tuning",
    "save",
]
