"""PySyft's own clients, over Wardsum's aggregator.

Each call is translated at the caller's own end: peers are the roster, datasets the catalogs, a job
a signed request, and its outputs what an owner released. Syft's sync and its runner are never made.
"""
