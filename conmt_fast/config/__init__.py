"""The options in groups, their defaults, and the resolved config."""
