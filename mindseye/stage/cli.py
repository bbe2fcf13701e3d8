"""How a script starts and ends: flags from its Options, and one line when it cannot go on."""

import atexit
import gc
import io
import sys
from collections.abc import Callable
from typing import TypeVar

from mindseye.console import Refusal, causes, out_of_memory, processes
from mindseye.stage.options import MEMORY, declared

import tyro

Options = TypeVar("Options")


def run(options_type: type[Options], main: Callable[[Options], None], shares_work: bool = False) -> None:
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="backslashreplace")  # an id in any script can be named on any console
    # The libraries make a million objects that never die. Looking through them for garbage would cost three seconds.
    gc.set_threshold(10_000, 10, 100)
    atexit.register(gc.freeze)
    options = None
    try:
        options = tyro.cli(options_type, description=sys.modules[main.__module__].__doc__)
        if processes() > 1 and not shares_work:
            raise Refusal("this script runs as one process; start it with python")
        main(options)
    except (Exception, KeyboardInterrupt) as error:
        chain = list(causes(error))
        if any(isinstance(cause, KeyboardInterrupt) for cause in chain):
            print("Interrupted. The same command goes on from what was saved.", file=sys.stderr)
            sys.exit(130)
        if isinstance(error, Refusal):
            sys.exit(" ".join(str(error).splitlines()))
        output = getattr(options, "out", None) or "The output"
        if any("No space left" in str(cause) for cause in chain):
            sys.exit(f"{output}: No space left on device")
        if out_of_memory(error):
            flags = [option.flag for option in declared(options) if MEMORY in option.marks]
            sys.exit(f"Out of memory: lower {' or '.join(flags) or 'the size of the input'}.")
        if isinstance(error, OSError):
            sys.exit(f"{error.filename or output}: {error.strerror or error}")
        raise


def run_script(name: str, arguments: list[str]) -> None:
    """Another script's command line, in this process: no second import of PyTorch, and no child to outlive a kill."""
    import runpy

    own = sys.argv
    sys.argv = [f"{name}.py", *arguments]
    try:
        runpy.run_module(f"mindseye.{name}", run_name="__main__", alter_sys=True)
    finally:
        sys.argv = own
