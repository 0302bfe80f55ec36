"""Measured choices: what the tuner may try, the file that it writes, and how entries are used."""
