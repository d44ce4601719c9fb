"""`solvent bench` and `solvent plot`."""
