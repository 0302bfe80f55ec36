"""Rewriting and loading `torch.export` programs."""
