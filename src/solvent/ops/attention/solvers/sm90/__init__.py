"""Warp-specialized attention kernels for Hopper."""
