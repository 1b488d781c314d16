"""Quality and consistency of translations."""
