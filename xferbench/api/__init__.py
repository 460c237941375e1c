"""What Python programs call. The commands that work on results are these functions with flags."""
