"""Hosts: the only code that knows a framework's graph."""
