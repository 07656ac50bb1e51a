"""Working PyTorch programs, into which one known fault at a time can be put."""
