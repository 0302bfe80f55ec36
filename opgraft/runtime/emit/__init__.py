"""`opgraft.emit`: writes what a target gets for a model. Only `torch_models` needs torch."""
