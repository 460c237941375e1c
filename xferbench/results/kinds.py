"""The point type of each kind of result."""

from xferbench.kinds.kv.point import KvPoint
from xferbench.kinds.matrix.point import MatrixPoint
from xferbench.results.model import Point, SweepPoint
from xferbench.results.ranks import AllToAllPoint, GemmScatterPoint

POINT_TYPES: dict[str, type[Point]] = {
    "sweep": SweepPoint,
    "kv": KvPoint,
    "matrix": MatrixPoint,
    "alltoall": AllToAllPoint,
    "gemm-scatter": GemmScatterPoint,
}
