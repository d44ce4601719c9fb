"""A linear layer so small that its launches take the time, such as those that make squeeze-and-excite's gate."""
