"""Kernels. Each takes a variant of a schedule and chooses nothing."""
