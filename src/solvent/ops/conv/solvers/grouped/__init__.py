"""Direct depthwise and grouped convolution. A lane slides down the image, and reuses each input row in registers."""
