"""Times a model with opgraft and without, for `opgraft.benchmark`."""
