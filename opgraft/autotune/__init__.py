"""`opgraft.tune`: benchmarks a site's legal schedules against its original, on either host."""
