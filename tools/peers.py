"""Each of iNLG's stages as its library's own examples would write it. benchmark.py runs these as commands.

python tools/peers.py PEER ROWS FEATURES MODEL OUT DEVICE DTYPE
"""

import json
import sys
from pathlib import Path
from typing import Any

from mindseye.networks.inlg import PREFIX, Visual

import numpy as np
import torch
import torch.nn.functional as F
from PIL import Image
from torch import Tensor
lazy import open_clip
lazy import transformers as tf

Rows = list[dict[str, Any]]


def open_clip_loop(rows: Rows) -> None:
    model, preprocess = open_clip.create_model_from_pretrained(MODEL, "openai", device=DEVICE)
    paths: Any = [Path(ROWS).parent / row["image"] for row in rows]

    def pixels(batch: list[Path]) -> Tensor:
        return torch.stack([preprocess(Image.open(path)) for path in batch])

    # Forked workers start at once. By Python's default each would import the libraries again, and the peer be slower.
    loader = torch.utils.data.DataLoader(paths, 64, num_workers=2, collate_fn=pixels, multiprocessing_context="fork")
    with torch.inference_mode(), torch.autocast(DEVICE, DTYPE, enabled=torch.float32 != DTYPE):
        np.save(OUT, torch.cat([model.eval().encode_image(batch.to(DEVICE)).float().cpu() for batch in loader]))


def language_model(dtype: torch.dtype) -> tuple[Any, Any]:
    tokenizer = tf.AutoTokenizer.from_pretrained(MODEL)
    tokenizer.pad_token = tokenizer.pad_token or tokenizer.eos_token
    is_bart = tf.AutoConfig.from_pretrained(MODEL).is_encoder_decoder
    kind = tf.AutoModelForSeq2SeqLM if is_bart else tf.AutoModelForCausalLM
    return tokenizer, kind.from_pretrained(MODEL, dtype=dtype).to(DEVICE)


def with_prefix(lm: Any, visual: Visual, v: Tensor, ids: Tensor, mask: Tensor) -> dict[str, Tensor]:
    x = torch.cat([visual.mapper(v).to(lm.dtype), lm.get_input_embeddings()(ids)], dim=1)
    return {"inputs_embeds": x, "attention_mask": F.pad(mask, (PREFIX, 0), value=1)}


class Prefixed(torch.nn.Module):
    """With the teacher loss alone, which spares the peer a little work."""

    def __init__(self, lm: Any, visual: Visual) -> None:
        super().__init__()
        self.lm, self.visual = lm, visual

    def forward(self, input_ids: Tensor, attention_mask: Tensor, labels: Tensor, v: Tensor) -> dict[str, Tensor]:
        if not self.lm.config.is_encoder_decoder:
            labels = F.pad(labels, (PREFIX, 0), value=-100)
        inputs = with_prefix(self.lm, self.visual, v, input_ids, attention_mask)
        return {"loss": self.lm(**inputs, labels=labels, use_cache=False).loss}


def trainer(rows: Rows, batch_size: int) -> None:
    (tokenizer, lm), features, examples = language_model(torch.float32), np.load(FEATURES), []
    for row, v in zip(rows, features, strict=True):
        for reference in row["references"]:
            ids, labels = tokenizer([row["text"], reference]).input_ids
            if not lm.config.is_encoder_decoder:
                ids, labels = ids + labels, [-100] * len(ids) + labels
            examples.append({"input_ids": ids, "labels": labels, "v": v.tolist()})
    model = Prefixed(lm, Visual(features.shape[1], lm.config.hidden_size, 8))
    settings = tf.TrainingArguments(
        OUT, per_device_train_batch_size=batch_size, num_train_epochs=1, learning_rate=2e-5, weight_decay=0.01,
        bf16=torch.bfloat16 == DTYPE, fp16=torch.float16 == DTYPE, use_cpu=DEVICE == "cpu", save_strategy="no",
    )  # fmt: skip
    tf.Trainer(model, settings, tf.DataCollatorForSeq2Seq(tokenizer), examples).train()
    torch.save(model.state_dict(), Path(OUT, "weights.pt"))


@torch.inference_mode()
def generate(rows: Rows) -> None:
    (tokenizer, lm), visual = language_model(DTYPE), Visual.read(f"{MODEL}/visual.pt").to(DEVICE, DTYPE)
    features, is_bart, texts = torch.tensor(np.load(FEATURES)).to(DEVICE, DTYPE), lm.config.is_encoder_decoder, []
    beams, side, limit = (10, "right", 64) if is_bart else (1, "left", 150)
    settings: Any = {"num_beams": beams, "max_new_tokens": limit, "no_repeat_ngram_size": 0, "early_stopping": False}
    if not is_bart:  # a story ends at its fourth full stop, as ours does
        full_stop = tokenizer.convert_tokens_to_ids(".")
        settings["stopping_criteria"] = [lambda ids, _: (ids == full_stop).sum(1) >= 4]
    for start in range(0, len(rows), size := 64 // beams):
        contexts = [row["text"] for row in rows[start : start + size]]
        batch = tokenizer(contexts, padding=True, padding_side=side, return_tensors="pt").to(DEVICE)
        inputs = with_prefix(lm, visual, features[start : start + size], batch.input_ids, batch.attention_mask)
        texts += tokenizer.batch_decode(lm.generate(**inputs, **settings), skip_special_tokens=True)
    Path(OUT).write_text("".join(json.dumps({"text": text.strip()}) + "\n" for text in texts))


PEERS = {
    "features": open_clip_loop,
    "pretrain_mapper": lambda rows: trainer(rows, 40),
    "finetune": lambda rows: trainer(rows, 8),
    "generate": generate,
}

if __name__ == "__main__":
    PEER, ROWS, FEATURES, MODEL, OUT, DEVICE, dtype_name = sys.argv[1:]
    DTYPE = getattr(torch, dtype_name)
    PEERS[PEER]([json.loads(line) for line in Path(ROWS).read_bytes().splitlines()])
