"""Prepares the weights of several layers at once: their cast, their layout, and a factor for each filter."""
