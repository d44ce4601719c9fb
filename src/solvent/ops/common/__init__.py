"""What several primitives share. It is not a primitive itself."""
