"""The bias and the variance for any convex fits and any score.

See docs/reference/theory.md, "Any fit and any score".
A row and a coordinate (one covariate's coefficients) each solve a cavity problem, in which the rest of the
data is Gaussian noise. `engine` runs the stages: `fits`, `fit_pairs`, then `covariance`. The
coordinates' problem is in `coordinates`, or for a lasso on correlated covariates in `sampled_coordinates`.

Every coefficient is multiplied by √n, and a sum over the covariates is divided by n, so n appears nowhere
else. A fit's *field* is its prediction for a new row. It has *loadings* on the three true indices
(Z, z₁, z₂), and a Gaussian *orthogonal* part η that is independent of them.

Docstrings give shapes with these axis names:

    design   one of the designs in the batch
    term     one of the terms that differ in their shares of the rows
    pair     one of the distinct ordered pairs of terms (t, u). A prime marks u
    role     the use of a row's cell in a term: which fits it trains, and whether it is scored
    arm      a row's treatment: control and treated, or the quadrature nodes of a continuous treatment
    fit      one of a term's fits. The treatment's is the first
    group    covariates with the same true coefficients and the same eigenvalue
    index    Z, z₁, z₂
"""
