"""The tokens value and its files."""
