"""Everything that touches a device or a process: the backend, torch ops, detection, caches."""
