"""Compares two ONNX files, by their outputs and at each grafted node."""
