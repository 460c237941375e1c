"""A matrix product whose columns are computed by all ranks and delivered to all."""
