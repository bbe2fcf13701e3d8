"""The second half of `make demo`: put scikit-image's sample photographs into examples/museum.md.

python tools/demo_photos.py out/demo
"""

import shutil
import sys
from importlib.metadata import distribution
from pathlib import Path

from mindseye.console import Refusal
from mindseye.models import sources
from mindseye.models.presets import LAPTOP
from mindseye.stage.cli import run_script

ARTICLE = Path(__file__).parent.parent / "examples" / "museum.md"  # it credits the photographs
SAMPLES = ["astronaut.png", "brick.png", "chelsea.png", "coffee.png", "coins.png", "grass.png", "gravel.png"]
SAMPLES += ["hubble_deep_field.jpg", "retina.jpg", "rocket.jpg"]


def main(out: Path) -> None:
    try:
        sources.find_clip(LAPTOP.clip)
        sources.find(LAPTOP.alt_text, "--captioner")
    except Refusal as refusal:
        return print(f"The page with photographs is left out, since a model cannot be had here. {refusal}")
    (photos := out / "photos").mkdir(parents=True, exist_ok=True)
    for name in SAMPLES:
        shutil.copyfile(str(distribution("scikit-image").locate_file(f"skimage/data/{name}")), photos / name)
    run_script("illustrate", [str(ARTICLE), f"--photos={photos}", "--pictures=5", f"--out={out}"])


if __name__ == "__main__":
    main(Path(sys.argv[1]))
