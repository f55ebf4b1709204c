"""Clipping, noise, accounting and per-patient gradients."""
