"""The ZeroMQ channel between the two roles."""
