"""Several processes that run one workload together: starting, watching, sharing memory and timing."""
