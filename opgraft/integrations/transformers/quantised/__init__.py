"""Keeps a model's quantised layers packed, in its compiled step and in its prompt."""
