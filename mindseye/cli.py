"""How a stage starts and ends: flags from its Options, one run to an output, and one line when it cannot go on."""

import io
import math
import os
import sys
from collections.abc import Callable, Iterator
from typing import Any, Literal

import tyro

SetName = Literal["paper", "laptop", "pocket"]
Device = Literal["auto", "cuda", "mps", "cpu"]
Precision = Literal["auto", "float32"]

MAY_BE_ZERO = {"seed", "guidance", "contrastive", "switch", "warmup", "save_every", "cache_gb", "workers"}
MEMORY_OPTIONS = ("batch_size", "max_tokens", "cache_gb")
FRACTIONS = {"fraction", "top_p"}


class Refusal(Exception):
    """A fault in what the user gave. The message names the file or flag, and the cause."""


def rank() -> int:
    """This process's number under torchrun or accelerate launch. Number 0 speaks, and writes the outputs."""
    return int(os.environ.get("RANK", 0))


def processes() -> int:
    return int(os.environ.get("WORLD_SIZE", 1))


def say(line: str) -> None:
    if rank() == 0:
        print(line, flush=True)


def check_numbers(options: Any) -> None:
    for name, value in vars(options).items():
        if type(value) in (int, float):
            flag = f"--{name.replace('_', '-')} {value}"
            if not math.isfinite(value) or value < 0 or (value == 0 and name not in MAY_BE_ZERO):
                raise Refusal(f"{flag}: must be {'0 or more' if name in MAY_BE_ZERO else 'more than 0'}")
            if name in FRACTIONS and value > 1:
                raise Refusal(f"{flag}: must be at most 1")


def run(options_type: type, main: Callable[[Any], None], shares_work: bool = False) -> None:
    from mindseye.files import locked  # files.py imports Refusal from here

    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="backslashreplace")  # an id in any script can be named on any console
    options: Any = tyro.cli(options_type, description=sys.modules[main.__module__].__doc__)
    output = getattr(options, "output", options.out)
    try:
        check_numbers(options)
        if processes() > 1 and not shares_work:
            raise Refusal("this stage runs as one process; only render, wit_images and wit_finetune share out work")
        with locked(output):
            main(options)
    except (Exception, KeyboardInterrupt) as error:
        chain = list(causes(error))  # torch and safetensors wrap Ctrl-C, or a full disk, in errors of their own
        if any(isinstance(cause, KeyboardInterrupt) for cause in chain):
            print("Interrupted. The same command goes on from what was saved.", file=sys.stderr)
            sys.exit(130)
        if isinstance(error, Refusal):
            sys.exit(" ".join(str(error).splitlines()))
        if any("No space left" in str(cause) for cause in chain):
            sys.exit(f"{output}: No space left on device")
        if out_of_memory(error):
            flags = [f"--{name.replace('_', '-')}" for name in MEMORY_OPTIONS if hasattr(options, name)]
            sys.exit(f"Out of memory: lower {' or '.join(flags) or 'the size of the input'}.")
        if isinstance(error, OSError):
            sys.exit(f"{error.filename or output}: {error.strerror or error}")
        raise


def causes(error: BaseException | None) -> Iterator[BaseException]:
    while error:
        yield error
        error = error.__context__


def out_of_memory(error: BaseException) -> bool:
    return isinstance(error, MemoryError) or "out of memory" in str(error) or "allocate memory" in str(error)
