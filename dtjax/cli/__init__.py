"""absl flags in, one workflow called, exit status out."""
