"""Programs that use a peer the way its own users do, with nothing of xferbench in the loop."""
