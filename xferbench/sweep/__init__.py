"""What to measure: options, the cases they mean, and where blocks lie."""
