"""The code behind a result: a function, and every definition of ours that it names, directly or through others.

Each definition is compared by its syntax tree, so comments, docstrings and layout do not count. A class counts whole.
"""

import ast
import functools
import inspect
from collections import defaultdict
from collections.abc import Iterator
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import mindseye
from mindseye.formats.files import digest

PACKAGE = Path(mindseye.__file__).resolve().parent
# These only keep the books, so an edit to them is no reason to draw or train again.
BOOKKEEPING = [
    "console.py", "formats/files.py", "formats/records.py", "formats/store.py", "models/hardware.py",
    "models/sources.py", "stage/cache.py", "stage/cli.py", "stage/code.py", "stage/options.py", "stage/stage.py",
    "stage/drawing.py", "stage/array.py", "stage/writing.py", "stage/gill_checkpoint.py", "stage/scoring.py", "pages",
]  # fmt: skip
BY_VALUE = ("Options", "Preset")  # the Stage compares the values of their fields instead
Definition = ast.FunctionDef | ast.AsyncFunctionDef | ast.ClassDef


@dataclass
class Module:
    definitions: dict[str, list[ast.AST]]  # under "", the statements that define nothing, such as torch.set_flag(...)
    imports: dict[str, set[str]]  # a name -> the dotted paths that it is imported from


@dataclass
class Code:
    digests: dict[str, str] = field(default_factory=dict)  # "teacher_loss in finetune.py" -> its digest
    fields: set[tuple[str, str]] = field(default_factory=set)  # those that it reads, such as ("Options", "seed")


def assigned(statement: ast.stmt) -> list[str]:
    if isinstance(statement, Definition):
        return [statement.name]
    if isinstance(statement, ast.Assign | ast.AnnAssign):
        targets = statement.targets if isinstance(statement, ast.Assign) else [statement.target]
        if all(isinstance(target, ast.Name) for target in targets):
            return [ast.unparse(target) for target in targets]
    return [""]


@functools.cache
def parse(source: bytes) -> Module:
    tree, module = ast.parse(source), Module(defaultdict(list), defaultdict(set))
    for node in ast.walk(tree):
        if isinstance(body := getattr(node, "body", None), list):
            node.body = [s for s in body if not (isinstance(s, ast.Expr) and isinstance(s.value, ast.Constant))]  # type: ignore[attr-defined]
        for alias in node.names if isinstance(node, ast.Import | ast.ImportFrom) else []:
            if isinstance(node, ast.ImportFrom):
                module.imports[alias.asname or alias.name].add(f"{node.module}.{alias.name}")
            else:
                first = alias.name.partition(".")[0]
                module.imports[alias.asname or first].add(alias.name if alias.asname else first)
    for statement in tree.body:
        starts_script = isinstance(statement, ast.If) and "__main__" in ast.unparse(statement.test)
        if not starts_script and not isinstance(statement, ast.Import | ast.ImportFrom):
            for name in assigned(statement):
                module.definitions[name].append(statement)
    return module


def mentions(node: ast.AST) -> Iterator[str]:
    """The names in it, each with the attributes that follow: scene.prompts, and not all of scene."""
    dotted = node
    while isinstance(dotted, ast.Attribute):
        dotted = dotted.value
    if isinstance(dotted, ast.Name):
        yield ast.unparse(node)
    else:
        for child in ast.iter_child_nodes(node):
            yield from mentions(child)


@functools.cache
def summary(node: ast.AST) -> tuple[str, set[str], dict[str, str]]:
    """Its text, the names in it, and which of those are an Options or a Preset."""
    typed = {name.lower(): name for name in BY_VALUE}
    for argument in ast.walk(node):
        if isinstance(argument, ast.arg) and (kind := getattr(argument.annotation, "id", None)) in BY_VALUE:
            typed[argument.arg] = kind
    return ast.unparse(node), set(mentions(node)), typed


def locate(dotted: str, beside: Path) -> tuple[Path, str] | None:
    """The file and the definition that a dotted path names, if it is ours or lies beside the script. "*" is all."""
    parts = dotted.split(".")
    root = PACKAGE.parent if parts[0] == PACKAGE.name else beside
    for length in range(len(parts), 0, -1):
        stem = root.joinpath(*parts[:length])
        for file in (stem.with_suffix(".py"), stem / "__init__.py"):
            if file.is_file():
                return file, parts[length] if length < len(parts) else "*"
    return None


def behind(*roots: Any) -> Code:
    code, seen, modules = Code(), set[tuple[Path, str]](), dict[Path, Module]()
    skipped = [PACKAGE / name for name in BOOKKEEPING]
    places = dict[str, tuple[Path, str] | None]()
    queue = [(Path(inspect.getfile(inspect.unwrap(root))).resolve(), root.__qualname__.split(".")[0]) for root in roots]
    beside = queue[0][0].parent
    while queue:
        file, name = place = queue.pop()
        if place in seen or name == "Options" or file in skipped or file.parent in skipped:
            continue
        seen.add(place)
        if file not in modules:
            modules[file] = parse(file.read_bytes())
            queue.append((file, ""))
            if (saved := file.stat().st_mtime_ns) > mindseye.IMPORTED_AT:
                code.digests[f"{file.name}, which was saved while Python was running,"] = str(saved)
        module, texts = modules[file], []
        wanted = {name} if name in module.imports else set()  # a name that this module only hands on
        if name == "*":
            wanted = set(module.definitions)
        for node in module.definitions.get(name, []):
            text, names, typed = summary(node)
            texts.append(text)
            wanted |= names
            parts = (dotted.split(".") for dotted in names if "." in dotted)
            code.fields |= {(typed[first], second) for first, second, *_ in parts if first in typed}
        for dotted in sorted(wanted):
            first, dot, rest = dotted.partition(".")
            if first in module.definitions:
                queue.append((file, first))
            starred = [origin.removesuffix("*") + first for origin in module.imports.get("*", ())]
            for origin in sorted([*module.imports.get(first, ()), *starred]):
                texts.append(origin)
                if (path := origin + dot + rest) not in places:
                    places[path] = locate(path, beside)
                if found := places[path]:
                    queue.append(found)
        if name in module.definitions and name != "Preset":
            code.digests[f"{name or 'a statement'} in {file.name}"] = digest(texts)[:12]
    return code
