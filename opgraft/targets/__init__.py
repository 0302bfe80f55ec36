"""Hardware descriptors: their schema, the built-in ones, and detection."""
