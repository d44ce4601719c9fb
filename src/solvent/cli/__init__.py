"""The `solvent` command."""
