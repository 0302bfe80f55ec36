"""The IR: the `core` and `fused` dialects, schedules and remarks. Imports nothing else of ours."""
