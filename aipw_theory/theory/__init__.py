"""The asymptotic theory of docs/reference/theory.md: a design in, numbers out."""
