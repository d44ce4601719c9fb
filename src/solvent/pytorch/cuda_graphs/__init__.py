"""Replays a graph that would wait for the host as CUDA graphs, with the same results and side effects."""
