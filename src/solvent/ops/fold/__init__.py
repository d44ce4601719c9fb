"""Unfold copies sliding windows into columns, and fold sums them back."""
