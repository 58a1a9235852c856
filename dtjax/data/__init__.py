"""Task files, splits and the built-in material."""
