"""MLIR as text. Writing it needs no torch-mlir; running it does."""
