"""ONNX models. Nothing here imports torch."""
