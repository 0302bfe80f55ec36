"""`opgraft.emit`: writes what a target gets for a model. The ONNX path imports no torch."""
