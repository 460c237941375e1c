"""The regression gate: new results against a base, against floors, or both."""
