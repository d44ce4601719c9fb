"""Runs PyTorch models on Solvent."""
