"""nixlbench's command line, processes and table, on top of the sweep."""
