"""What it means for two computations to be equivalent, in NumPy and for any host."""
