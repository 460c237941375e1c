"""Everything that touches the GPU vendor's software."""
