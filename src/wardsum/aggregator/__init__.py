"""The HTTPS service that forwards sealed messages and adds masked vectors."""
