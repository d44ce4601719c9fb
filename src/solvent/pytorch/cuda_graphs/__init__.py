"""Replays a graph that would wait for the host as CUDA graphs, so that nothing but its speed can tell."""
