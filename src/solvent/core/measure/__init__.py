"""Find: verifies and times solutions."""
