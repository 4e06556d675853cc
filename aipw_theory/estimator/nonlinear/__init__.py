"""The nonlinear step: screened features, series terms and boosted trees."""
