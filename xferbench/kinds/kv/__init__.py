"""A language model's KV cache on its way from prefill to decode."""
