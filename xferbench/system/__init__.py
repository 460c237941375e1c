"""Facts about the machine, and the processes that xferbench starts on it."""
