"""What a kind of result declares, so that the table and the plots can show it."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, Generic, TypeVar

from xferbench.present.identity import point_fields
from xferbench.results.model import Point
from xferbench.settings import Settings

if TYPE_CHECKING:
    from xferbench.present.grid import Grid

P = TypeVar("P", bound=Point)


@dataclass(frozen=True)
class Option(Generic[P]):
    """Something that was asked for: said once in the heading if constant, else a column and a part of lines' names."""

    title: str
    text: Callable[[P], str]
    phrase: str = "{}"  # how a value reads away from its column, like "batch {}"
    usual: str | None = None  # a value not worth saying when every point has it
    undecided: str | None = None  # a planned value that the run replaces, so that it needs a column
    width: int = 0  # room for what replaces it
    always_column: bool = False
    number: Callable[[P], float] | None = None  # its place on a plot's x axis; the first that varies is taken

    def values(self, points: Sequence[P]) -> list[str]:
        return list(dict.fromkeys(map(self.text, points)))

    def varies(self, points: Sequence[P]) -> bool:
        texts = map(self.text, points)
        first = next(texts, None)
        return any(text != first for text in texts)


@dataclass(frozen=True)
class Column(Generic[P]):
    """Something that was measured. Rows are printed before later ones are known, so the width is declared."""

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
    limit: Callable[[P], float | None] = lambda _: None  # the hardware's
    reference: Callable[[P], float | None] = lambda _: None  # the ceiling, where people may see it
    reference_title: str = "reference copy"
    ceiling: Callable[[P], float | None] = lambda _: None  # as measured, for floors and the gate
    repeat_ceilings: Callable[[P], Sequence[float]] = lambda _: ()


@dataclass(frozen=True, kw_only=True)
class View(Generic[P]):
    settings: type[Settings]  # the command's options, from which a case's identity follows
    options: tuple[Option[P], ...]
    columns: tuple[Column[P], ...]
    figures: tuple[Figure[P], ...]  # the headline first
    details: Callable[[P], Sequence[str]] = lambda _: ()  # lines under a point's row
    # These three get the points that have figures.
    notes: Callable[[Sequence[P]], Sequence[str]] = lambda _: ()  # what the yardsticks are, under tables and plots
    summary: Callable[[Sequence[P]], Sequence[str]] = lambda _: ()  # lines under the table
    grids: Callable[[Sequence[P]], Sequence["Grid"]] | None = None  # plotted as heat maps, in place of lines

    @property
    def headline(self) -> Figure[P]:
        return self.figures[0]

    def case_fields(self, point: P) -> dict[str, Any]:
        """The point's own part of its identity. The run's `Conditions` are the rest."""
        return {name: getattr(point, name) for name in point_fields(self.settings, type(point)).values()}

    def key(self, point: P) -> tuple[object, ...]:
        return tuple(self.case_fields(point).values())

    def has_figures(self, point: P) -> bool:
        """A failed point may carry numbers, but they are not those of a correct transfer."""
        return point.status == "ok" and any((figure.value(point) or 0) > 0 for figure in self.figures)

    def varying(self, points: Sequence[P]) -> list[Option[P]]:
        return [option for option in self.options if option.varies(points)]

    def groups(self, points: Sequence[P], within: Sequence[Option[P]]) -> dict[str, list[P]]:
        """Sets of points that differ in the options `within` alone, named by what tells the sets apart."""
        parts = [option for option in self.varying(points) if option not in within]
        groups: dict[str, list[P]] = {}
        for point in points:
            groups.setdefault(", ".join(part.phrase.format(part.text(point)) for part in parts), []).append(point)
        return groups

    def constants(self, points: Sequence[P], without: Sequence[Option[P]] = ()) -> str:
        """The options that all of `points` share, as a phrase."""
        return ", ".join(
            option.phrase.format(text)
            for option in (self.options if points else ())
            if option not in without and (text := option.text(points[0])) != option.usual and not option.varies(points)
        )
