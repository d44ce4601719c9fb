"""Problems, solvers, selection, Find, verification and timing. Nothing here names a primitive."""
