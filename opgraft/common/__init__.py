"""Messages, files, rounding and optional dependencies, for every other package."""
