"""The two processes of a run: the initiator, and the target with its worker."""
