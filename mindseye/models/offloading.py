"""A renderer that is larger than the GPU's memory stays in main memory, and diffusers brings in what is at work."""

from typing import Any

from mindseye.console import in_bytes, say

import torch

FOR_WEIGHTS = 0.75  # of the free memory; a guess at what leaves enough for the pictures


def place(pipeline: Any, device: torch.device) -> None:
    parts = [part for part in pipeline.components.values() if isinstance(part, torch.nn.Module)]
    sizes = [sum(weight.nbytes for weight in part.parameters()) for part in parts]
    free = torch.cuda.mem_get_info(device)[0] if device.type == "cuda" else 0  # a Mac's GPU shares the main memory
    if device.type != "cuda" or sum(sizes) <= FOR_WEIGHTS * free:
        pipeline.to(device)
        return

    why = f"the renderer takes {in_bytes(sum(sizes))} and the GPU has {in_bytes(free)} free"
    if max(sizes) <= FOR_WEIGHTS * free:
        say(f"{why}, so one part at a time is on it")
        pipeline.enable_model_cpu_offload(device=device)
    else:
        say(f"{why}, so one layer at a time is on it, which is slow")
        pipeline.enable_sequential_cpu_offload(device=device)
