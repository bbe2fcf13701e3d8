"""GILL (Koh et al., 2023) in image-generation mode: eight learned [IMG] tokens and the GILLMapper.

    g      = LM([text ; IMG0 .. IMG7]) at the eight [IMG] positions
    output = Mapper(g + [IMG0 .. IMG7])          which stands in for the renderer's text encoder

A picture is always wanted here, so GILL's captioning and retrieval heads and its choice of [IMG0] are left out.
The eight embeddings are a tensor of their own. The LM's table and tokenizer are never touched, so they cannot drift.
"""

from pathlib import Path
from typing import Any

from mindseye import load, records, sources
from mindseye.cli import Refusal
from mindseye.rows import Row
from mindseye.sets import RELEASED_GILL_LLM

import torch
from torch import Tensor, nn
from torch.nn.utils.rnn import pad_sequence

IMG_TOKENS = 8
IMG_KEY, MAPPER_KEY = "model.input_embeddings.weight", "model.gen_text_hidden_fcs.0."  # the released file's names


class Mapper(nn.Module):
    """Learned queries, one for each of the text encoder's positions, read the eight states."""

    def __init__(self, lm_width: int, tokens: int, out_width: int, width: int, layers: int) -> None:
        super().__init__()
        self.fc = nn.Linear(lm_width, width)
        shape: dict[str, Any] = dict(nhead=4, dim_feedforward=4 * width, dropout=0.0, batch_first=True, norm_first=True)
        encoder = nn.TransformerEncoder(nn.TransformerEncoderLayer(width, **shape), layers, nn.LayerNorm(width), False)
        self.tfm = nn.Transformer(width, num_decoder_layers=layers, custom_encoder=encoder, **shape)
        self.query_embs = nn.Parameter(torch.randn(1, tokens, width))
        self.model = nn.Linear(width, out_width)

    def forward(self, x: Tensor) -> Tensor:
        queries = self.query_embs.expand(len(x), -1, -1)
        return self.model(self.tfm(self.fc(x), queries))  # (rows, 8, lm_width) -> (rows, tokens, out_width)

    @torch.no_grad()
    def begin_as_average(self, usual_input: Tensor, usual_output: Tensor) -> None:
        """Start where each query gets the mean of the eight states, and the output is the usual target.

        From random weights the paragraph barely reaches the output, and small data is memorised before it does.
        """
        self.fc.bias.sub_(self.fc.weight @ usual_input)  # an LM's states share a large part that says nothing
        self.model.weight.zero_()
        self.model.bias.copy_(usual_output)
        identity = torch.eye(self.fc.out_features)
        for name, weight in self.tfm.named_parameters():
            if "linear2" in name or "self_attn.out_proj" in name:  # these branches begin by adding nothing
                weight.zero_()
            elif name.endswith("multihead_attn.in_proj_weight"):  # no preference among the states; values unchanged
                queries, _, values = weight.chunk(3)
                queries.zero_()
                values.copy_(identity)
            elif name.endswith("multihead_attn.out_proj.weight"):
                weight.copy_(identity)


class GILL(nn.Module):
    """All that is trained."""

    def __init__(self, lm_width: int, tokens: int, out_width: int, width: int = 512, layers: int = 4) -> None:
        super().__init__()
        self.img = nn.Parameter(torch.randn(IMG_TOKENS, lm_width))
        self.mapper = Mapper(lm_width, tokens, out_width, width, layers)

    def forward(self, img_hidden: Tensor) -> Tensor:
        return self.mapper(img_hidden.float() + self.img)

    def stored(self) -> dict[str, Any]:
        tensors = {IMG_KEY: self.img} | self.mapper.state_dict(prefix=MAPPER_KEY)
        return {"state_dict": {key: tensor.detach().cpu().clone() for key, tensor in tensors.items()}}


def img_hidden(lm: Any, img: Tensor, texts: list[list[int]]) -> Tensor:
    """g, (rows, 8, width), in one plain pass. Padding comes last, where a causal LM cannot see it."""
    embed = lm.get_input_embeddings()
    rows = [torch.cat([embed(torch.tensor(ids, device=img.device)), img.to(lm.dtype)]) for ids in texts]
    states = lm(inputs_embeds=pad_sequence(rows, batch_first=True), use_cache=False).last_hidden_state
    return torch.stack([row[len(ids) : len(ids) + IMG_TOKENS] for row, ids in zip(states, texts, strict=True)])


def first_embeddings(tokenizer: Any, lm: Any) -> Tensor:
    """The [IMG] tokens begin as words after which the LM would name the subject, and not as noise."""
    ids = tokenizer("The text ends here.\n\nPicture: A photo of the", add_special_tokens=False).input_ids
    return lm.get_input_embeddings().weight[ids[-IMG_TOKENS:]].float()


def paragraph(row: Row, with_title: bool) -> str:
    return f"{row.title}. {row.text}".strip() if with_title and row.title else row.text.strip()


def tokenise(tokenizer: Any, lm: Any, texts: list[str], max_tokens: int) -> tuple[list[list[int]], list[bool]]:
    """The ids, cut so that the eight tokens still fit whole, and which texts were cut."""
    room = min(max_tokens, lm.config.max_position_embeddings) - IMG_TOKENS
    if room < 1:
        raise Refusal(f"--max-tokens {max_tokens}: leaves no room for text before the {IMG_TOKENS} [IMG] tokens")
    ids = [tokenizer(text, split_special_tokens=True, truncation=True, max_length=room + 1).input_ids for text in texts]
    return [row[:room] for row in ids], [len(row) > room for row in ids]


def read(path: Path) -> tuple[GILL, records.Record]:
    """Our checkpoint or GILL's released one, and its record (empty for the latter). Other tensors are ignored."""
    record = records.read(path, "wit_finetune", optional=True)
    stored = load.checkpoint(path)
    if not record and "ours" in stored:
        raise Refusal(f"{path}: {records.record_path(path).name} is missing; it says which models this is for")
    tensors = {key.removeprefix("module."): value for key, value in stored.get("state_dict", {}).items()}
    for key in (IMG_KEY, f"{MAPPER_KEY}query_embs", f"{MAPPER_KEY}model.weight"):
        if key not in tensors:
            raise Refusal(f"{path}: lacks the tensor {key}")
    _, tokens, width = tensors[f"{MAPPER_KEY}query_embs"].shape
    layers = len({key.split(".")[6] for key in tensors if key.startswith(f"{MAPPER_KEY}tfm.decoder.layers.")})
    gill = GILL(tensors[IMG_KEY].shape[1], tokens, len(tensors[f"{MAPPER_KEY}model.weight"]), width, layers or 1)
    load.fill(gill.mapper, tensors, path, MAPPER_KEY)
    gill.img.data.copy_(tensors[IMG_KEY][-IMG_TOKENS:])  # an unpruned checkpoint has the whole table, these last
    return gill.eval(), record


def find_llm(path: Path, gill: GILL, record: records.Record, wanted: str | None) -> sources.Source:
    """The LM that a checkpoint was trained with. Vicuna is as wide as OPT, so the width alone proves nothing."""
    llm = sources.find(wanted or (record["models"]["llm"]["name"] if record else RELEASED_GILL_LLM), "--llm")
    if record:
        sources.must_match(path, "LLM", record["models"]["llm"], llm.noted)
    elif (config := load.config(llm)).model_type != "opt" or config.word_embed_proj_dim != gill.img.shape[1]:
        raise Refusal(f"{path}: GILL's released checkpoint is for an OPT {gill.img.shape[1]} wide, not for {llm.name}")
    return llm


def must_fit(
    path: Path, gill: GILL, record: records.Record, name: str, shape: tuple[int, ...], fingerprint: str
) -> None:
    """Refuse a text encoder other than the one that the mapper imitates. The released file tells only its shape."""
    own = (gill.mapper.query_embs.shape[1], gill.mapper.model.out_features)
    if own != tuple(shape) or record.get("text_encoder", fingerprint) != fingerprint:
        made_for = record["models"]["renderer"]["name"] if record else "Stable Diffusion 1.5"
        raise Refusal(f"{path}: made for the text encoder of {made_for}, not for that of {name}")
