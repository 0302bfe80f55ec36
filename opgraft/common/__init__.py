"""Messages, files and optional packages, for every layer."""
