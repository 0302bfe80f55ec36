"""Whether two computations are equivalent. The modules at this level need only NumPy."""
