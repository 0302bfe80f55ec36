"""Runs torch models and grafted calls beside the original and a float64 run of it."""
