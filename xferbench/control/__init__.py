"""How processes are started, find each other, talk, and notice that one is gone. It knows nothing of what they do."""
