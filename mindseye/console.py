"""Talking to the user: one line when a command cannot go on, and one voice when several processes run."""

import os
import sys
import threading
from collections.abc import Callable, Iterator, Sequence, Sized
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager, nullcontext
from contextvars import ContextVar
from itertools import batched, pairwise
from typing import Any

lazy from accelerate.utils import gather_object
lazy from tqdm import tqdm

type Batches[T] = list[list[T]]
BARS = threading.RLock()
CALLER = ContextVar("CALLER", default="")  # "shell" while a command line runs


class Refusal(Exception):
    """A fault in what the user gave. The message names the file or flag, and the cause."""


class OutOfMemory(MemoryError):
    def __init__(self, doing: str, ways: dict[str, str]) -> None:
        self.doing, self.ways = doing, ways  # by flag, the advice that can help


def from_python() -> bool:
    """Was a script's `main` called by other Python code? That code may have replaced any of our functions."""
    return CALLER.get() != "shell"


def rank() -> int:
    """This process's number under torchrun or accelerate launch. Number 0 speaks, and writes the outputs."""
    return int(os.environ.get("RANK", 0))


def processes() -> int:
    return int(os.environ.get("WORLD_SIZE", 1))


def gather[T](own: list[T]) -> list[T]:
    """Every process's list, joined. It waits for them all."""
    if processes() == 1:
        return own
    return gather_object(own)


def wait_for_everyone() -> None:
    gather([])


def say(line: str) -> None:
    if rank() == 0:
        with tqdm.external_write_mode(nolock=True) if "tqdm" in sys.modules else nullcontext():  # above any bar
            print(line, flush=True)


def listed(names: Sequence[str], most: int = 4) -> str:
    rest = f" and {len(names) - most} more" if len(names) > most else ""
    return ", ".join(names[:most]) + rest


def in_bytes(size: int) -> str:
    return f"{size / 1e9:.1f} GB" if size >= 10**8 else f"{size / 1e6:.1f} MB"


def ahead[T, R](function: Callable[[T], R], groups: Batches[T], threads: int | None) -> Iterator[list[R]]:
    """Each group's results. While the caller works on one, threads start on the next."""
    with ThreadPoolExecutor(threads) as workers:
        started = (workers.map(function, group) for group in [*groups, []])
        for results, _ in pairwise(started):
            yield list(results)


def progress_bar(*arguments: Any, **settings: Any) -> tqdm:
    """It shows only when there is a terminal."""
    tqdm.set_lock(BARS)  # tqdm's own lock would start a helper process
    return tqdm(*arguments, **settings, leave=False, disable=True if rank() else None)


def progress[B: Sized](groups: Sequence[B], doing: str) -> Iterator[B]:
    with progress_bar(total=sum(map(len, groups)), desc=doing) as bar:
        for group in groups:
            yield group
            bar.update(len(group))


def batches[T](items: Sequence[T], size: int, doing: str) -> Iterator[list[T]]:
    return progress([list(batch) for batch in batched(items, size)], doing)


def causes(error: BaseException | None) -> Iterator[BaseException]:
    """Libraries wrap Ctrl-C, a full disk or a dropped connection in errors of their own."""
    while error:
        yield error
        error = error.__cause__ or error.__context__


def out_of_memory(error: BaseException) -> bool:
    phrases = ("out of memory", "allocate memory", "not enough memory")  # CUDA's and MPS's, Linux's, Windows's
    return isinstance(error, MemoryError) or any(phrase in str(error) for phrase in phrases)


@contextmanager
def needing_memory(doing: str, ways: dict[str, str]) -> Iterator[None]:
    try:
        yield
    except Exception as error:
        if out_of_memory(error):
            raise OutOfMemory(doing, ways) from error
        raise
