"""Importing this makes Python collect garbage rarely, which saves a third of the time that PyTorch takes to load."""

import atexit
import gc
import sys

gc.set_threshold(100_000)


@atexit.register
def _skip_the_last_collection():
    """From 3.9, Triton would list on stderr all of its objects that are left."""
    if getattr(sys.modules.get("solvent.runtime.language"), "RELEASE", ()) < (3, 9):
        gc.freeze()
    else:
        gc.unfreeze()
