"""Hardware descriptors, and one planner for each op. Pure functions: no graph walk, no device."""
