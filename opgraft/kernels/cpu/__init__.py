"""C++ kernels: one header for each op, instantiated for the types and tiles of a call."""
