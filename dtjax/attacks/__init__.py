"""Attacks, their goals, and the tables of suites and training recipes."""
