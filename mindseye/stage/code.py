"""The code behind an output: its script, and every file of ours or beside it that the script imports."""

import ast
import functools
import importlib
import os
import sys
import time
from collections.abc import Iterator
from pathlib import Path

import mindseye
from mindseye.formats.files import digest, file_digest, remembered

PACKAGE = Path(mindseye.__file__).resolve().parent
PARSER = digest(sys.version, file_digest(Path(__file__)))  # all that decides what `parse` gives, but for the source


def parse(source: bytes) -> tuple[str, list[str]]:
    """A digest that ignores comments, docstrings and layout; and the dotted names imported, in functions too."""
    tree, imported = ast.parse(source), []
    for node in ast.walk(tree):
        if isinstance(body := getattr(node, "body", None), list):
            body[:] = [line for line in body if not (isinstance(line, ast.Expr) and type(line.value) is ast.Constant)]
        if isinstance(node, ast.Import):
            imported += [alias.name for alias in node.names]
        if isinstance(node, ast.ImportFrom):
            start = "." * node.level + (f"{node.module}." if node.module else "")
            imported += [start + alias.name for alias in node.names]
    return digest(ast.unparse(tree)), imported


def files_named(dotted: str, importer: Path, script: Path) -> Iterator[str]:
    """What importing it runs: each package on the way, and the module. An installed library is none of ours."""
    parts = dotted.lstrip(".").split(".")
    if dots := len(dotted) - len(dotted.lstrip(".")):
        folder = importer.parents[dots - 1]
    else:
        folder = PACKAGE.parent if parts[0] == PACKAGE.name else script.parent
    start = str(folder)  # strings, since there are thousands to try
    for part in parts:
        start += f"/{part}"
        yield from filter(os.path.isfile, [f"{start}.py", f"{start}/__init__.py"])


def imported_by(script: Path) -> dict[str, str]:
    """Each file's digest, by its name."""
    found: dict[str, str] = {}
    waiting = [str(script := script.resolve())]
    for file in map(Path, waiting):  # the list grows as it is read
        is_package = file != script and file.is_relative_to(PACKAGE)
        name = file.relative_to(PACKAGE.parent if is_package else script.parent, walk_up=True).as_posix()
        source = file.read_bytes()  # parsing them all would take as long as the rest of an unchanged run
        found[name], imported = remembered(digest(PARSER, source), functools.partial(parse, source))
        if mindseye.IMPORTED_AT < (saved := file.stat().st_mtime_ns) <= time.time_ns():
            found[name] += f", saved at {saved}"  # Python may have read it before that
        waiting += {path for dotted in imported for path in files_named(dotted, file, script)} - set(waiting)
    return dict(sorted(found.items()))


def import_all(script: Path) -> dict[str, str]:
    """Left lazy, a file of ours could be read hours into the work, after an edit. Returns the digests afterwards."""
    for name in imported_by(script):
        if name.startswith(f"{PACKAGE.name}/"):
            importlib.import_module(name.removesuffix(".py").removesuffix("/__init__").replace("/", "."))
    return imported_by(script)
