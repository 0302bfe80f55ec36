"""Runs grafted calls beside what they replaced, in torch."""
