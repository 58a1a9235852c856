"""What the built-in goals look for in a reply."""
