"""Depthwise and grouped convolution: strips of outputs that walk down the image, and reuse each row in registers."""
