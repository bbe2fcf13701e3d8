"""How a stage starts and ends: flags from its Options, one run to an output, and one line when it cannot go on."""

import io
import math
import os
import sys
from collections.abc import Callable
from typing import Any, Literal

import tyro

SetName = Literal["paper", "laptop", "pocket"]
Device = Literal["auto", "cuda", "mps", "cpu"]
Precision = Literal["auto", "float32"]

MAY_BE_ZERO = {"seed", "guidance", "contrastive", "switch", "warmup", "save_every", "cache_gb", "workers"}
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
    try:
        check_numbers(options)
        if processes() > 1 and not shares_work:
            raise Refusal("this stage runs as one process; only render, wit_images and wit_finetune share out work")
        with locked(getattr(options, "output", options.out)):
            main(options)
    except Refusal as refusal:
        sys.exit(" ".join(str(refusal).splitlines()))
    except KeyboardInterrupt:
        print("Interrupted. The same command goes on from what was saved.", file=sys.stderr)
        sys.exit(130)
    except OSError as error:
        sys.exit(f"{error.filename or options.out}: {error.strerror or error}")
    except Exception as error:
        if disk_full(error):
            sys.exit(f"{options.out}: No space left on device")
        if not out_of_memory(error):
            raise
        flags = [f"--{name.replace('_', '-')}" for name in ("batch_size", "max_tokens") if hasattr(options, name)]
        sys.exit(f"Out of memory: lower {' or '.join(flags) or '--fraction'}, or choose smaller --models.")


def out_of_memory(error: BaseException) -> bool:
    return isinstance(error, MemoryError) or "out of memory" in str(error) or "allocate memory" in str(error)


def disk_full(error: BaseException | None) -> bool:
    """torch and safetensors wrap the system's error in their own."""
    return error is not None and ("No space left" in str(error) or disk_full(error.__context__))
