"""The pseudo-random weights on which the original code's outputs in data/parity were recorded."""

import json
import math
import zlib
from pathlib import Path

import numpy as np
import torch

FOLDER = Path(__file__).parent / "data" / "parity"
SHAPES = json.loads((FOLDER / "shapes.json").read_text())


def noise(name, shape):
    return np.random.default_rng(zlib.crc32(name.encode())).standard_normal(shape)


def tensor(name, shape):
    if len(shape) < 2:
        mean, scale = (3, 0.2) if not shape else (0, 0.1) if name.endswith("bias") else (1, 0.2)
    else:
        mean, scale = 0, 1 if name.endswith("query_embs") else math.prod(shape[1:]) ** -0.5
    return torch.tensor(mean + scale * noise(name, shape), dtype=torch.float32)


def weights(model):
    return {name: tensor(name, shape) for name, shape in SHAPES[model].items()}


def vectors(name):
    return {key: torch.from_numpy(value) for key, value in np.load(FOLDER / f"{name}.npz").items()}


def close(ours, theirs):
    torch.testing.assert_close(ours, theirs, atol=1e-4, rtol=0)
