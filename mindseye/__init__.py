"""What the stage scripts share. The stages themselves lie at the top of the checkout."""

import os
from pathlib import Path

# A wheel carries the scripts inside this package. In a checkout they are one folder up.
if not (Path(__file__).parent / "render.py").exists():
    __path__.append(str(Path(__file__).parent.parent))

# The libraries read these when first imported. Their chatter would drown the stages' own lines.
os.environ.setdefault("TRANSFORMERS_VERBOSITY", "error")
os.environ.setdefault("DIFFUSERS_VERBOSITY", "error")
os.environ.setdefault("HF_HUB_VERBOSITY", "error")
os.environ.setdefault("TOKENIZERS_PARALLELISM", "false")
os.environ.setdefault("DISABLE_SAFETENSORS_CONVERSION", "1")  # else loading .bin weights writes to the hub
# On Linux, huge pages make a large tensor several times quicker to allocate. A training step allocates many.
os.environ.setdefault("THP_MEM_ALLOC_ENABLE", "1")
