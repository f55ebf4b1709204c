"""Hospitals train one model together, and no patient record leaves a hospital."""
