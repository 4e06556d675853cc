"""The variance of cross-fit AIPW with least squares, in closed form. See docs/reference/theory.md.

The estimate is a weighted sum of outcomes, so its variance is a sum, over pairs of terms, of the mean product
of a row's two weights. `theory.weight_moments` integrates the basis under one fit. Then:

    basis         a row's weight on a term's cells: "The score" and "A linear fit" on the theory page
    covariance    the integrals under two fits; "Two terms" and "Plug-in variance"
    engine        all of that, for any array of designs

The axes of arrays have these names:

    design       one of the designs in the batch
    arm          a row's arm: control, treated. It has length 1 where the two are mirror images
    fit          one of the propensity fits that differ in their number of training rows
    link         one of the ways in which two fits are related
    pair         one of the distinct pairs of terms (t, u)
    side         which term of a pair: t, u. A prime on the theory page marks the other side
    cell         a set of rows that plays one part in t and one in u
    eigenvalue   of the covariates' covariance; always the last axis
    node         of a quadrature rule; always the last axis
"""
