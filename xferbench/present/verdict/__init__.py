"""What a result means: its verdict and its findings, worked out from the result alone."""
