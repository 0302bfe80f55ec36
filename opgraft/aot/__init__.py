"""`opgraft.emit`: a target's kernels as files, ahead of time. The ONNX path imports no torch."""
