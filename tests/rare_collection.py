"""Importing this makes Python collect garbage rarely, which saves a third of the time that PyTorch takes to load."""

import atexit
import gc

gc.set_threshold(100_000)
atexit.register(gc.freeze)  # or the last collection visits everything once more
