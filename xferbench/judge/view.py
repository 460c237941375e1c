"""What a kind of result declares, so that it can be shown, judged and compared."""

from collections.abc import Callable, Collection, Hashable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from pkgutil import resolve_name
from typing import Any, Generic, TypeVar

from xferbench.judge.identity import HOSTS, Conditions, point_fields
from xferbench.results.grouping import grouped
from xferbench.results.kinds import KINDS
from xferbench.results.model import Latency, Point, Result
from xferbench.settings import Settings
from xferbench.wording import MISSING, format_number, format_share, printable

P = TypeVar("P", bound=Point)
Rows = list[dict[str, str]]  # each row maps its columns' titles to its cells
Export = Callable[[Result[Any], Callable[[str], None]], str]  # formats a result, and may call a function to warn

LOG_SCALE_RATIO = 30  # over a wider range, a linear scale would paint most cells of a heat map alike


@dataclass(frozen=True)
class Option(Generic[P]):
    """An input of a point, such as its block size. It is a column if it varies, and else goes in the heading."""

    title: str
    text: Callable[[P], str]
    phrase: str = "{}"  # how a value reads away from its column, like "batch {}"
    usual: str | None = None  # a default value, which the heading leaves out
    undecided: str | None = None  # a placeholder such as "auto", which the run replaces, so it needs a column
    width: int = 0  # the column's width in characters while its value is `undecided`
    always_column: bool = False
    number: Callable[[P], float] | None = None  # its numeric value; the first such option that varies is the x axis
    is_load: bool = False  # it is numeric but not a size, so each of its values starts a series of its own

    def values(self, points: Sequence[P]) -> list[str]:
        return list(dict.fromkeys(map(self.text, points)))

    def varies(self, points: Sequence[P]) -> bool:
        texts = map(self.text, points)
        first = next(texts, None)
        return any(text != first for text in texts)


@dataclass(frozen=True)
class Column(Generic[P]):
    """A table column of measured values. Its width is declared, as rows are printed before later ones are known."""

    title: str
    text: Callable[[P], str]
    width: int = 0
    left: bool = False
    when: Callable[[P], bool] | None = None  # shown only if true of some point, which may be merely planned
    needs_repeats: bool = False


@dataclass(frozen=True)
class Figure(Generic[P]):
    """A measured quantity: one panel of a plot."""

    title: str
    unit: str
    value: Callable[[P], float | None]
    higher_is_better: bool = True
    repeats: Callable[[P], Sequence[float]] = lambda _: ()
    spread: Callable[[P], float | None] = lambda _: None  # the standard deviation within a run, over the mean
    limit: Callable[[P], float | None] = lambda _: None  # the most that the hardware could give
    reference: Callable[[P], float | None] = lambda _: None  # the reference copy, where it is fit to be shown
    reference_title: str = "reference copy"
    ceiling: Callable[[P], float | None] = lambda _: None  # what floors and the gate divide by, shown or not
    repeat_ceilings: Callable[[P], Sequence[float]] = lambda _: ()
    is_plotted: Callable[[P], bool] = lambda _: True  # it gets a panel if this is true of some point

    def range_text(self, point: P) -> str:
        repeats = self.repeats(point)
        return format_share(max(repeats) - min(repeats), self.value(point)) if len(repeats) > 1 else MISSING


@dataclass(frozen=True, kw_only=True)
class Grid:
    """The labels and values of one heat map."""

    title: str
    unit: str
    row_title: str
    column_title: str
    rows: Sequence[str]  # top to bottom
    columns: Sequence[str]
    cells: Mapping[tuple[str, str], float | None]  # by row and column; those left out are blank
    higher_is_better: bool = True
    marks_slow: bool = False  # all cells should be alike, so a page colours the slow ones; 0 is a pair that failed
    sections: Mapping[str, str] = field(default_factory=dict)  # the name of each group of labels, by its first label
    suspects: Collection[str] = ()  # the labels to highlight

    @classmethod
    def of(cls, points: Sequence[P], row: Option[P], column: Option[P], figure: Figure[P], title: str = "") -> "Grid":
        """Makes a grid of `figure` from points that all have figures and differ only in `row` and `column`."""
        return cls(
            title=title or figure.title,
            unit=figure.unit,
            row_title=row.title,
            column_title=column.title,
            rows=row.values(sorted(points, key=row.number) if row.number else points),
            columns=column.values(sorted(points, key=column.number) if column.number else points),
            cells={(row.text(point), column.text(point)): figure.value(point) for point in points},
            higher_is_better=figure.higher_is_better,
        )

    def lines(self) -> list[str]:
        table = [["", *self.columns]]
        table += [[row, *(format_number(self.cells.get((row, name))) for name in self.columns)] for row in self.rows]
        width = max(len(cell) for line in table for cell in line) + 2
        heading = f"{self.title} ({self.unit}; rows: {self.row_title}, columns: {self.column_title})"
        return [printable(heading), *(printable("".join(cell.rjust(width) for cell in line)) for line in table)]


@dataclass(frozen=True, kw_only=True)
class FleetView(Generic[P]):
    """How to show a kind that measures many hosts, names its own suspects, and has too many points to list."""

    hosts: Callable[[P], tuple[str, ...]]
    worst: Callable[[Sequence[P]], Sequence[P]]  # picks the few points that the table shows
    standing: Callable[[Sequence[P]], Sequence[P]]  # picks one point of each case for comparisons and floors
    likeness: Callable[[P], Hashable]  # points with the same key are taken to be equally noisy
    grids: Callable[[Result[P]], Sequence[Grid]] | None = None  # heat maps that need more than the measured points


@dataclass(frozen=True, kw_only=True)
class View(Generic[P]):
    """How one kind of result is shown, judged and compared."""

    settings: type[Settings]  # the command's options, from which a case's identity follows
    options: tuple[Option[P], ...]
    columns: tuple[Column[P], ...]
    figures: tuple[Figure[P], ...]  # the first is the main figure
    details: Callable[[P], Sequence[str]] = lambda _: ()  # lines under a point's row
    # The next three functions are given only the points that have figures.
    notes: Callable[[Sequence[P]], Sequence[str]] = lambda _: ()  # lines that explain the limits and references
    summary: Callable[[Sequence[P]], Sequence[str]] = lambda _: ()  # lines under the table
    grids: Callable[[Sequence[P]], Sequence[Grid]] | None = None  # plotted as heat maps, in place of lines
    map_axes: tuple[Option[P], Option[P]] | None = None  # without `grids`, the axes of a report's heat map
    fleet: FleetView[P] | None = None
    tests_server: bool = False  # its points are CheckPoints, so the verdict is the output and sets the exit status
    exports: Mapping[str, Export] = field(default_factory=dict)  # further values of --format

    # For the verdict. The first three take a ResultIndex, whose type cannot be named here because it imports this file.
    headlines: Callable[[Any], Rows] | None = None  # makes the verdict's table; by default it has a row for each point
    findings: Callable[[Any], Iterable[Any]] = lambda _: ()  # yields Findings beyond those that every kind gets
    evidence: Callable[[Any], Iterable[Any]] = lambda _: ()  # yields Evidence beyond what every kind gets
    own_gpu_remedy: str = "choose two with --initiator-device and --target-device"  # if processes share a GPU
    visits_every_pair: bool = False  # if so, a GPU paired with itself or over PCIe is not reported
    one_piece_gb_s: Callable[[P], float | None] = lambda _: None  # the rate of the same bytes sent as one block

    # For comparisons and floors.
    derived_fields: tuple[str, ...] = ()  # a point's fields that identify its case, though no option sets them
    route_fields: tuple[str, ...] = ("backend", "initiator_seg", "target_seg")  # points equal in these are also pooled
    is_compared: Callable[[P], bool] = lambda _: True  # false for points that never have the headline figure
    also_compared: tuple[Figure[P], ...] = ()  # besides the headline and a sweep's latency
    latencies: Callable[[P], Mapping[str, Latency | None]] = lambda point: {"": getattr(point, "latency_us", None)}

    @property
    def headline(self) -> Figure[P]:
        return self.figures[0]

    def case_fields(self, point: P) -> dict[str, Any]:
        """Returns the point's fields that identify its case. The run's `Conditions` complete that identity."""
        names = (*point_fields(self.settings, type(point)).values(), *self.derived_fields)
        return {name: getattr(point, name) for name in names}

    def key(self, point: P) -> tuple[object, ...]:
        return tuple(self.case_fields(point).values())

    def conditions(self, result: Result[Any]) -> Conditions:
        conditions = Conditions.of(result, self.settings, KINDS[result.kind].point)
        if self.fleet:  # each point has its own hosts, whichever others took part
            return replace(conditions, place=conditions.place | {HOSTS: None}, hostnames=())
        if result.groups:  # a fleet's all-reduce keeps to the NICs that `cluster` was given
            nics = ",".join(result.options.get("device_list", ())) or None
            return replace(conditions, place=conditions.place | {"device_list": nics})
        return conditions

    def has_figures(self, point: P) -> bool:
        """Whether the point succeeded and measured something. A failed point's numbers do not count."""
        return point.status == "ok" and any((figure.value(point) or 0) > 0 for figure in self.figures)

    def grids_of(self, result: Result[P]) -> Sequence[Grid]:
        if self.fleet and self.fleet.grids:
            return self.fleet.grids(result)
        return self.grids(list(filter(self.has_figures, result.points))) if self.grids else []

    def lacking_own_gpu(self, points: Sequence[P]) -> list[P]:
        """Returns the points whose processes share a GPU, but for the diagonal of a matrix that also has links."""
        shared: list[Any] = [point for point in points if point.shared_gpu]
        if self.visits_every_pair and len(shared) < len(points):
            return [point for point in shared if point.initiator_device != point.target_device or point.shares]
        return shared

    def varying(self, points: Sequence[P]) -> list[Option[P]]:
        return [option for option in self.options if option.varies(points)]

    def groups(self, points: Sequence[P], within: Sequence[Option[P]]) -> dict[str, list[P]]:
        """Groups the points that differ only in the options `within`. Each key names a group by its other options."""
        parts = [option for option in self.varying(points) if option not in within]
        return grouped(points, lambda point: ", ".join(part.phrase.format(part.text(point)) for part in parts))

    def constants(self, points: Sequence[P], without: Sequence[Option[P]] = ()) -> str:
        """Returns a phrase that lists the option values which all of `points` share."""
        return ", ".join(
            option.phrase.format(text)
            for option in (self.options if points else ())
            if option not in without and (text := option.text(points[0])) != option.usual and not option.varies(points)
        )


def view_of(kind: str) -> View[Any]:
    view: View[Any] = resolve_name(KINDS[kind].view)
    return view
