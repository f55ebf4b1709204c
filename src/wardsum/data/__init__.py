"""Schemas, readers, mock data and row-by-row encoding."""
