"""Tokens in the formats of other runtimes."""
