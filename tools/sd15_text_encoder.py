"""Make a renderer's folder that holds only Stable Diffusion 1.5's text encoder, from OpenAI's CLIP ViT-L/14.

    python tools/sd15_text_encoder.py out/sd15-text
    python features.py rows.jsonl --captions --renderer out/sd15-text --out targets.npy

They are the same weights. So GILL can be trained on its real targets without the renderer; the folder cannot draw.
"""

import json
from pathlib import Path

from mindseye.models import sources
from mindseye.networks.clip import Clip
from mindseye.networks.text_encoder import TextEncoder

import torch
import torch.nn.functional as F
import tyro

BLOCK_NAMES = {  # open_clip's -> transformers'
    "ln_1": "layer_norm1",
    "ln_2": "layer_norm2",
    "attn.out_proj": "self_attn.out_proj",
    "mlp.c_fc": "mlp.fc1",
    "mlp.c_proj": "mlp.fc2",
}


def renamed(theirs: dict[str, torch.Tensor]) -> dict[str, torch.Tensor]:
    ours = {
        "embeddings.token_embedding.weight": theirs["token_embedding.weight"],
        "embeddings.position_embedding.weight": theirs["positional_embedding"],
    }
    for kind in ("weight", "bias"):
        ours[f"final_layer_norm.{kind}"] = theirs[f"ln_final.{kind}"]
        for i in range(12):
            block, layer = f"transformer.resblocks.{i}", f"encoder.layers.{i}"
            ours |= {f"{layer}.{new}.{kind}": theirs[f"{block}.{old}.{kind}"] for old, new in BLOCK_NAMES.items()}
            for part, tensor in zip("qkv", theirs[f"{block}.attn.in_proj_{kind}"].chunk(3), strict=True):
                ours[f"{layer}.self_attn.{part}_proj.{kind}"] = tensor
    return ours


def main(out: Path, /) -> None:
    library, clip = sources.transformers(), Clip("ViT-L-14")
    model = library.CLIPTextModel(
        library.CLIPTextConfig(hidden_size=768, intermediate_size=3072, num_attention_heads=12)
    )
    model.load_state_dict(renamed(clip.model.state_dict()))
    model.save_pretrained(out / "text_encoder")

    vocab = {token: i for token, i in clip.tokenizer.encoder.items() if i < 49406}
    vocab |= {"<|startoftext|>": 49406, "<|endoftext|>": 49407}
    tokenizer = library.CLIPTokenizer(vocab=vocab, merges=list(clip.tokenizer.bpe_ranks), model_max_length=77)
    tokenizer.save_pretrained(out / "tokenizer")
    parts = {"text_encoder": ["transformers", "CLIPTextModel"], "tokenizer": ["transformers", "CLIPTokenizer"]}
    index = {"_class_name": "StableDiffusionPipeline", "unet": [None, None], **parts}
    (out / "model_index.json").write_text(json.dumps(index))

    # The state at the end token, once projected, must be CLIP's own vector of the text.
    text = "A lighthouse on a rocky coast, at dawn"
    state = TextEncoder(str(out.resolve()))([text])[0, len(tokenizer(text).input_ids) - 1]
    torch.testing.assert_close(
        F.normalize(state @ clip.model.text_projection, dim=0), clip.texts([text])[0], atol=1e-4, rtol=0
    )


if __name__ == "__main__":
    tyro.cli(main, description=__doc__)
