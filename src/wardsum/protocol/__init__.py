"""Identities, signed and sealed messages, and the HTTPS client."""
