"""The black-box search, which is led by replies alone."""
