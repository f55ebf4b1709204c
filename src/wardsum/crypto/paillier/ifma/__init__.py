"""Batch arithmetic on AVX-512 IFMA. Importing a module of this package imports numba."""
