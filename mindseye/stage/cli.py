"""How a script starts and ends: flags from its Options, and one line when it cannot go on."""

import atexit
import gc
import io
import os
import runpy
import sys
from collections.abc import Callable

from mindseye.console import CALLER, OutOfMemory, Refusal, causes, out_of_memory, processes
from mindseye.stage.options import MAIN_MEMORY, MEMORY, declared

import tyro


def run[Options](options_type: type[Options], main: Callable[[Options], None], shares_work: bool = False) -> None:
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="backslashreplace")  # an id in any script can be named on any console
    # The libraries make a million objects that never die. Looking through them for garbage would cost three seconds.
    gc.set_threshold(10_000, 10, 100)
    atexit.unregister(leave_quickly)
    atexit.register(leave_quickly)
    options = None
    try:
        options = tyro.cli(options_type, description=sys.modules[main.__module__].__doc__)
        if processes() > 1 and not shares_work:
            raise Refusal("this script runs as one process; start it with python")
        with CALLER.set(CALLER.get() or "shell"):
            main(options)
    except (Exception, KeyboardInterrupt) as error:
        chain = list(causes(error))
        if any(isinstance(cause, KeyboardInterrupt) for cause in chain):
            command = "Without --again, the command" if getattr(options, "again", False) else "The same command"
            print(f"Interrupted. {command} goes on from what was saved.", file=sys.stderr)
            sys.exit(130)
        if isinstance(error, Refusal):
            sys.exit(" ".join(str(error).splitlines()))
        output = getattr(options, "out", None) or "The output"
        if any("No space left" in str(cause) for cause in chain):
            sys.exit(f"{output}: No space left on device")
        if out_of_memory(error):
            sys.exit(memory_advice(error, options))
        if isinstance(error, OSError):
            sys.exit(f"{error.filename or output}: {error.strerror or error}")
        if isinstance(error, UnicodeEncodeError):  # some libraries cannot open such a path
            sys.exit(f"{error.object[:200]!a}: not UTF-8; rename the file or folder")
        raise


def leave_quickly() -> None:
    """Freeing the libraries' objects would take nearly two seconds, and the system is about to free them all.

    Triton's compiled code would then list its own as leaks. So from here on, only Python can write to stderr.
    """
    gc.freeze()
    if "triton" in sys.modules:
        sys.stderr = os.fdopen(os.dup(2), "w", buffering=1)
        os.dup2(os.open(os.devnull, os.O_WRONLY), 2)


def memory_advice(error: BaseException, options: object) -> str:
    """Only flags that this script has, and that can still go the way of less memory."""
    given = {option.flag: option for option in declared(options)}
    on_gpu = any("out of memory" in str(cause) for cause in causes(error))
    lower = [flag for flag, option in given.items() if MEMORY in option.marks and option.value not in (0, 1)]
    if not on_gpu:
        lower += [flag for flag, option in given.items() if MAIN_MEMORY in option.marks and option.value]
    doing, ways = "", {flag: f"lower {flag}" for flag in lower} | {"--models": "use smaller models"}
    if isinstance(error, OutOfMemory):
        doing, ways = f" while {error.doing}", error.ways
    if "--precision" in given and given["--precision"].value == "float32":
        ways["--precision"] = "leave out --precision float32"
    if on_gpu:
        ways["--device"] = "use --device cpu"
    advice = [way for flag, way in ways.items() if flag in given]
    return f"Out of {'GPU ' if on_gpu else ''}memory{doing}: {', or '.join([*advice, 'close other programs'])}."


def run_within(name: str, arguments: list[str]) -> None:
    """A stage that another script's `main` runs. If that was called from Python, so is the stage."""
    with CALLER.set(CALLER.get() or "Python"):
        run_script(name, arguments)


def run_script(name: str, arguments: list[str]) -> None:
    """Another script's command line, in this process: no second import of PyTorch, and no child to outlive a kill."""
    own = sys.argv
    sys.argv = [f"{name}.py", *arguments]
    try:
        runpy.run_module(f"mindseye.{name}", run_name="__main__", alter_sys=True)
    except SystemExit as stop:
        if stop.__context__ and out_of_memory(stop.__context__):  # the advice is for the script that was typed
            raise stop.__context__ from stop.__context__.__cause__
        raise
    finally:
        sys.argv = own
