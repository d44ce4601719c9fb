"""Ranks solutions without running them."""
