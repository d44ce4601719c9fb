"""Device facts, compiling and launching: the only place that touches Triton's internals."""
