"""Triton kernels.

Sizes and strides are annotated `tl.tensor`. Triton reads `int` as an order to use 32 bits, and then
no longer specialises a stride of 1, which turns every vector load into scalar ones.
"""
