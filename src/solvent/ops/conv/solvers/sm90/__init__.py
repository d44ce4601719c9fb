"""The library of warp-specialised kernel instances for Hopper."""
