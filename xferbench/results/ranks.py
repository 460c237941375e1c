"""What the points of the kinds that run on ranks have in common."""

from msgspec import field

from xferbench.results.model import Point


class RanksPoint(Point, kw_only=True):
    """Times run from one barrier to the next, so they are the slowest rank's and include one barrier."""

    method: str
    device: str
    ranks: int
    path: str | None = None
    gpus: list[str] = field(default_factory=list)  # the UUID of each rank's GPU
    barrier_us: float | None = None  # an empty step; never subtracted
    speedup: float | None = None  # over the fastest torch method of the same case and run
