"""Rewriting ONNX files, and opening them in onnxruntime. Nothing here imports torch."""
