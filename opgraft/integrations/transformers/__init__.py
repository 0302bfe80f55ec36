"""`opgraft.accelerate`: transformers' `generate`, with a recorded and compiled decode step."""
