"""Attacks on agents, aimed at the tools, arguments and secrets of each conversation."""
