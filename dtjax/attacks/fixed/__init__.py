"""Attacks in fixed wordings, which suit any data."""
