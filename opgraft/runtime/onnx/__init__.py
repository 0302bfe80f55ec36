"""Rewriting ONNX files, and running them in onnxruntime. Nothing here imports torch."""
