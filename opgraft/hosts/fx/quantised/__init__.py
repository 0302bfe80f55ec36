"""Reads the ways in which an FX graph spells a quantised weight, as a `Scheme`."""
