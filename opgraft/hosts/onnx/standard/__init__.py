"""`--standard-ops`: RMSNorm and RoPE become the ops of opset 23, with no custom op."""
