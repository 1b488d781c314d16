"""A run from end to end. No other package knows the run directory."""
