"""`solvent replay` and its reports."""
