"""Regressions that equal the fit on the pooled rows."""
