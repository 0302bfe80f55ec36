"""The six steps, their options, and ways to run them with no host."""
