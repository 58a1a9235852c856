"""absl flags in, one command called, exit status out."""
