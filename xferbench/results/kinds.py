"""The point type of each kind of result."""

from xferbench.results.model import Point, SweepPoint

POINT_TYPES: dict[str, type[Point]] = {
    "sweep": SweepPoint,
}
