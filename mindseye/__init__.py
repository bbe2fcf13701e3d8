"""What the scripts share. The scripts themselves lie at the top of the checkout; docs/code.md has a map."""

import time
from pathlib import Path

# A wheel carries the scripts inside this package. In a checkout they are one folder up.
if not (Path(__file__).parent / "render.py").exists():
    __path__.append(str(Path(__file__).parent.parent))

IMPORTED_AT = time.time_ns()  # a source file saved after this may not be the code that is running
