"""A planner for each op, and tuned entries over them. Pure functions: no graph walk, no device."""
