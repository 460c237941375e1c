"""What a stream of requests gave."""

from msgspec import Struct

from xferbench.results.model import Latency


class Stream(Struct, kw_only=True):
    offered_per_s: float
    completed_per_s: float
    capacity_per_s: float  # of the same requests back to back; at a higher rate the queue grows
    requests: int
    load_percent: float  # the time with a request in flight, against the time in which the requests arrived
    saturated: bool  # the queue grew, so the latencies would rise with the length of the run
    latency_ms: Latency  # from when a request was due until all of it had arrived
