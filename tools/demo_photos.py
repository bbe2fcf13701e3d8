"""The second half of `make demo`: put the sample photographs into examples/museum.md.

python tools/demo_photos.py out/demo
"""

import sys
from pathlib import Path

from mindseye.console import Refusal
from mindseye.models import sources
from mindseye.models.presets import LAPTOP
from mindseye.stage.cli import run_script

EXAMPLES = Path(__file__).parent.parent / "examples"


def main(out: Path) -> None:
    try:
        sources.find_clip(LAPTOP.clip)
        sources.find(LAPTOP.alt_text, "--captioner")
    except Refusal as refusal:
        return print(f"The page with photographs is left out, since a model cannot be had here. {refusal}")
    run_script("illustrate", [f"{EXAMPLES}/museum.md", f"--photos={EXAMPLES}/photos", "--pictures=5", f"--out={out}"])


if __name__ == "__main__":
    main(Path(sys.argv[1]))
