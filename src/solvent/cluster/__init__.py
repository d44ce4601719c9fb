"""Tuning on the workers of a dask cluster. Only this package imports dask."""
