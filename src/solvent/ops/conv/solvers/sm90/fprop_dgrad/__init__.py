"""The sm_90 kernel for fprop and dgrad that TMA feeds, with its epilogues and its instances."""
