"""What can run here, found by running it."""
