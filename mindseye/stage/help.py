"""--help without the seconds that PyTorch takes to import: of the script, only its Options are run."""

import ast
import sys
from contextlib import suppress
from pathlib import Path
from types import ModuleType


def answer_help(script: Path) -> None:
    """Prints the help and exits, if that is what the command line asks for."""
    if not {"-h", "--help"} & set(sys.argv[1:]):
        return
    tree = ast.parse(script.read_bytes())
    for options in [node for node in tree.body if isinstance(node, ast.ClassDef) and node.name == "Options"]:
        used = {node.id for node in ast.walk(options) if isinstance(node, ast.Name) and isinstance(node.ctx, ast.Load)}
        imports = [node for node in tree.body if isinstance(node, ast.Import | ast.ImportFrom)]
        needed = [node for node in imports if used & {alias.asname or alias.name for alias in node.names}]
        module = sys.modules["options_only"] = ModuleType("options_only")
        module.__file__ = str(script)  # tyro reads each flag's docstring from there
        try:
            exec(compile(ast.Module([*needed, options], []), script, "exec"), vars(module))
        except NameError:  # the Options use something else of the script, so it will have to run whole
            return
        import tyro

        with suppress(BrokenPipeError):  # as with --help | head
            tyro.cli(module.Options, prog=script.name, description=ast.get_docstring(tree))
        sys.exit(0)
