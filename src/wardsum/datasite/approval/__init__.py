"""Requests: their intake, their review and the owner's decision."""
