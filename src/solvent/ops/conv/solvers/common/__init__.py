"""What several of convolution's solver families share."""
