"""The primitives, one folder each."""
