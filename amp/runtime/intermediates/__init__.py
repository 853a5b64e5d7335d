"""What kernels compute on the way to their result, written out so that it can be measured and rounded."""
