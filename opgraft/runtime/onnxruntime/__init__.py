"""The custom-op library that runs grafted ONNX nodes. Nothing here imports torch."""
