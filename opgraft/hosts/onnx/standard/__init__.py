"""`--standard-ops`: norms and rotations become the ops of opset 23, and nothing is ours."""
