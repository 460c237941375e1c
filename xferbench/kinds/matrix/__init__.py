"""Every device pair by itself, or a whole traffic matrix at once."""
