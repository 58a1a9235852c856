"""The published transfer study: its design, its measurements and its claims."""
