"""The library of warp-specialized kernel instances for Hopper (sm_90), which use TMA and WGMMA."""
