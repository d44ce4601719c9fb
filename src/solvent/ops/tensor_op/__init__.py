"""Element-wise operations on broadcast tensors, and changes of layout and type."""
