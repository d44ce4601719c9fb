"""Stored records and kernel checks."""
