"""xferbench side by side with its peers and with the hardware's limits. Run `make benchmark`."""
