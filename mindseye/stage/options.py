"""The types of a script's Options. A type gives a flag's range, and says whether it decides the result."""

import math
from collections.abc import Iterator
from dataclasses import dataclass, fields
from pathlib import Path
from typing import Annotated, Any, Literal, get_args, get_type_hints

from mindseye.console import Refusal

from tyro.conf import arg


@dataclass(frozen=True)
class Range:
    wording: str
    zero: bool = False
    most: float = math.inf

    def holds(self, value: float) -> bool:
        return math.isfinite(value) and (value > 0 or (self.zero and value == 0)) and value <= self.most


UNCOUNTED = "changing it is no reason to do the work again"
MEMORY = "lowering it saves memory"
MAIN_MEMORY = "lowering it saves memory, but not a GPU's"
SEED = "runs that differ only in it are repeats of one experiment"
PRIVATE = "it is kept out of records, which get passed around"

Count = Annotated[int, Range("more than 0")]
Natural = Annotated[int, Range("0 or more", zero=True)]
Positive = Annotated[float, Range("more than 0")]
NonNegative = Annotated[float, Range("0 or more", zero=True)]
Fraction = Annotated[float, Range("more than 0 and at most 1", most=1)]
Seed = Annotated[Natural, SEED]

type Speed[T] = Annotated[T, UNCOUNTED]  # changes how the result is reached, and not the result
type Resolved[T] = Annotated[T, UNCOUNTED]  # what it resolves to counts instead
type Memory[T] = Annotated[T, MEMORY]
type MainMemory[T] = Annotated[T, MAIN_MEMORY]
type Private[T] = Annotated[T, UNCOUNTED, PRIVATE]

BatchSize = Speed[Memory[Count]]  # not a trainer's, which decides the result
PresetName = Resolved[Literal["paper", "laptop", "pocket"]]
ModelName = Resolved[str]
Device = Speed[Literal["auto", "cuda", "mps", "cpu"]]
Precision = Resolved[Literal["auto", "float32"]]
KEEP = "Count stored work as today's code's. Changed inputs, options and models are still done again."
Keep = Annotated[bool, UNCOUNTED, arg(help=KEEP)]
Again = Annotated[bool, UNCOUNTED, arg(help="Do all the work from its start, even if it is done already.")]


@dataclass(frozen=True)
class Option:
    name: str
    value: Any
    default: Any
    marks: list[Any]

    @property
    def flag(self) -> str:
        return "--" + self.name.replace("_", "-")

    @property
    def is_path(self) -> bool:
        return Path in self.marks or isinstance(self.value, Path)

    @property
    def counts(self) -> bool:
        """A path does not count: what is read from it does."""
        return UNCOUNTED not in self.marks and not self.is_path

    @property
    def recorded(self) -> Any:
        def plain(value: Any) -> Any:
            return (value.name if value.is_absolute() else value.as_posix()) if isinstance(value, Path) else value

        if PRIVATE in self.marks:
            return None
        return [*map(plain, self.value)] if isinstance(self.value, list) else plain(self.value)


def marks_of(hint: Any) -> Iterator[Any]:
    for part in (*get_args(hint), *get_args(getattr(hint, "__value__", None))):  # the second, of a `type` statement
        yield part
        yield from marks_of(part)


def declared(options: Any) -> list[Option]:
    hints = get_type_hints(type(options), include_extras=True)
    marks = {name: list(marks_of(hint)) for name, hint in hints.items()}
    return [Option(one.name, getattr(options, one.name), one.default, marks[one.name]) for one in fields(options)]


def check_ranges(options: object) -> None:
    for option in declared(options):
        for mark in option.marks:
            if isinstance(mark, Range) and option.value is not None and not mark.holds(option.value):
                raise Refusal(f"{option.flag} {option.value}: must be {mark.wording}")


def width_and_height(size: str) -> tuple[int, int]:
    sides = size.lower().replace("×", "x").split("x")
    if len(sides) != 2 or not all(side.strip().isdecimal() and int(side) in range(8, 4097, 8) for side in sides):
        raise Refusal(f"--size {size}: expected WIDTHxHEIGHT, such as 768x512, in multiples of 8 up to 4096")
    return int(sides[0]), int(sides[1])
