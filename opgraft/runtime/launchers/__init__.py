"""Each family's way to run a kernel on torch tensors."""
