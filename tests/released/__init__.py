"""What a released main promised: its interface, its result files and its control protocol."""
