"""The point type of each kind of result."""

from xferbench.results.kv import KvPoint
from xferbench.results.matrix import MatrixPoint
from xferbench.results.model import Point, SweepPoint

POINT_TYPES: dict[str, type[Point]] = {
    "sweep": SweepPoint,
    "kv": KvPoint,
    "matrix": MatrixPoint,
}
