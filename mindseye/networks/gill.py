"""GILL (Koh et al., 2023) joins a frozen language model (LM) to a frozen renderer, with no words in between.

    g      = LM([text ; IMG0 .. IMG7])      the LM's states at eight learned tokens that follow the text
    output = Mapper(g + [IMG0 .. IMG7])     which stands in for what the renderer's text encoder makes of a prompt

A picture is always wanted here, so GILL's captioning and retrieval heads and its choice of [IMG0] are left out.
The eight embeddings are a tensor of their own. The LM's table and tokenizer are never touched, so they cannot drift.
"""

from pathlib import Path
from typing import Any

from mindseye.console import Refusal
from mindseye.models import checkpoints, load, sources

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.nn.utils.rnn import pad_sequence

IMG_TOKENS = 8
IMG_KEY, MAPPER_KEY = "model.input_embeddings.weight", "model.gen_text_hidden_fcs.0."  # the released file's names


class Mapper(nn.Module):
    """An encoder-decoder. Learned queries, one for each of the text encoder's 77 positions, read the eight states."""

    def __init__(self, lm_width: int, tokens: int, out_width: int, width: int, layers: int) -> None:
        super().__init__()
        # The attributes have the names of the released checkpoint.
        self.fc = nn.Linear(lm_width, width)
        block: dict[str, Any] = dict(nhead=4, dim_feedforward=4 * width, dropout=0.0, batch_first=True, norm_first=True)
        layer = nn.TransformerEncoderLayer(width, **block)
        encoder = nn.TransformerEncoder(layer, layers, nn.LayerNorm(width), enable_nested_tensor=False)
        self.tfm = nn.Transformer(width, num_decoder_layers=layers, custom_encoder=encoder, **block)
        self.query_embs = nn.Parameter(torch.randn(1, tokens, width))
        self.model = nn.Linear(width, out_width)

    def forward(self, x: Tensor) -> Tensor:
        states = self.fc(x)  # (rows, 8, lm_width) -> (rows, 8, width)
        queries = self.query_embs.expand(len(x), -1, -1)  # (rows, 77, width)
        answers = self.tfm(states, queries)  # (rows, 77, width)
        return self.model(answers)  # (rows, 77, out_width)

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
    """All that is trained: the eight embeddings and the mapper."""

    def __init__(self, lm_width: int, tokens: int, out_width: int, width: int = 512, layers: int = 4) -> None:
        super().__init__()
        self.img = nn.Parameter(torch.randn(IMG_TOKENS, lm_width))
        self.mapper = Mapper(lm_width, tokens, out_width, width, layers)

    def forward(self, g: Tensor) -> Tensor:
        return self.mapper(g.float() + self.img)

    def stored(self) -> dict[str, Any]:
        tensors = {IMG_KEY: self.img} | self.mapper.state_dict(prefix=MAPPER_KEY)
        return {"state_dict": {key: tensor.detach().cpu().clone() for key, tensor in tensors.items()}}

    @classmethod
    def read(cls, path: Path | str) -> GILL:
        """Our checkpoint or GILL's released one. The sizes are read off the tensors, and other tensors are ignored."""
        stored = checkpoints.read(Path(path)).get("state_dict", {})
        tensors = {key.removeprefix("module."): value for key, value in stored.items()}
        for key in (IMG_KEY, f"{MAPPER_KEY}query_embs", f"{MAPPER_KEY}model.weight"):
            if key not in tensors:
                raise Refusal(f"{path}: lacks the tensor {key}")
        _, tokens, width = tensors[f"{MAPPER_KEY}query_embs"].shape
        out_width = len(tensors[f"{MAPPER_KEY}model.weight"])
        layers = {key.split(".")[6] for key in tensors if key.startswith(f"{MAPPER_KEY}tfm.decoder.layers.")}
        gill = cls(tensors[IMG_KEY].shape[1], tokens, out_width, width, len(layers) or 1)
        checkpoints.fill(gill.mapper, tensors, Path(path), MAPPER_KEY)
        gill.img.data.copy_(tensors[IMG_KEY][-IMG_TOKENS:])  # an unpruned checkpoint has the whole table, these last
        return gill.eval()


def tokenise(tokenizer: Any, lm: Any, texts: list[str], max_tokens: int) -> tuple[list[list[int]], list[int]]:
    """The ids, cut so that the eight tokens still fit, and how many tokens each text lost."""
    room = min(max_tokens, load.context_length(lm)) - IMG_TOKENS
    if room < 1:
        raise Refusal(f"--max-tokens {max_tokens}: leaves no room for text before the {IMG_TOKENS} [IMG] tokens")
    ids = [tokenizer(text, split_special_tokens=True).input_ids for text in texts]
    return [row[:room] for row in ids], [max(0, len(row) - room) for row in ids]


def token_counts(ids: list[list[int]], lost: list[int]) -> str:
    """The three figures that the paper gives for its data."""
    cut = sum(count > 0 for count in lost)
    mean = (sum(map(len, ids)) + sum(lost)) / len(ids)
    return (
        f"{mean:.1f} tokens a paragraph; {cut / len(ids):.1%} are cut, losing {sum(lost) / (cut or 1):.1f} on average"
    )


def first_embeddings(tokenizer: Any, lm: Any) -> Tensor:
    """The [IMG] tokens begin as words after which the LM would name the subject, and not as noise."""
    ids = tokenizer("The text ends here.\n\nPicture: A photo of the", add_special_tokens=False).input_ids
    return lm.get_input_embeddings()(torch.tensor(ids[-IMG_TOKENS:], device=lm.device)).float()


def img_hidden(lm: Any, img: Tensor, texts: list[list[int]]) -> Tensor:
    """g, (rows, 8, width), in one plain pass. Padding comes last, where a causal LM cannot see it."""
    embed = lm.get_input_embeddings()
    rows = [torch.cat([embed(torch.tensor(ids, device=img.device)), img.to(lm.dtype)]) for ids in texts]
    x = pad_sequence(rows, batch_first=True)  # (rows, longest + 8, width)
    states = lm(inputs_embeds=x, use_cache=False).last_hidden_state
    return torch.stack([row[len(ids) : len(ids) + IMG_TOKENS] for row, ids in zip(states, texts, strict=True)])


# ---- The same g in two passes, for training. Only the second needs gradients.


@torch.no_grad()
def read_paragraphs(lm: Any, texts: list[list[int]]) -> list[Tensor]:
    """The first pass: each paragraph's keys and values, (layers, 2, heads, its tokens, head width)."""
    ids = pad_sequence([torch.tensor(text) for text in texts], batch_first=True)
    layers = lm(input_ids=ids.to(lm.device), use_cache=True).cache.layers  # padding comes last, so it needs no mask
    pasts = []
    for row, text in enumerate(texts):
        unpadded = [half[row, :, : len(text)] for layer in layers for half in (layer.keys, layer.values)]
        pasts.append(torch.stack(unpadded).unflatten(0, (len(layers), 2)))
    return pasts


def img_hidden_after(lm: Any, img: Tensor, pasts: list[Tensor]) -> Tensor:
    """The second pass: g, (rows, 8, width). The eight tokens attend to the keys and values of the first."""
    lengths = torch.tensor([past.shape[3] for past in pasts], device=img.device)[:, None]  # (rows, 1)
    longest = int(lengths.max())
    cache = sources.transformers().DynamicCache()
    for layer in range(len(pasts[0])):
        padded = [F.pad(past[layer].to(img.device), (0, 0, 0, longest - past.shape[3])) for past in pasts]
        keys, values = torch.stack(padded, dim=1)  # each (rows, heads, longest, head width)
        cache.update(keys, values, layer)

    # A row is now [paragraph, padding, IMG]. The mask hides the padding, and the positions skip it.
    is_paragraph = torch.arange(longest, device=img.device) < lengths  # (rows, longest)
    mask = F.pad(is_paragraph, (0, IMG_TOKENS), value=True)
    positions = lengths + torch.arange(IMG_TOKENS, device=img.device)  # (rows, 8)
    x = img.to(lm.dtype).expand(len(pasts), -1, -1)
    return lm(inputs_embeds=x, attention_mask=mask, position_ids=positions, cache=cache).last_hidden_state


@torch.no_grad()
def allows_two_passes(lm: Any, img: Tensor) -> bool:
    """Each layer must attend to all that came before. A sliding window or a recurrent layer would count the padding."""
    texts = [[5, 6, 7, 8, 9, 10, 11, 12], [13]]
    cache = getattr(lm(input_ids=torch.tensor(texts[:1], device=lm.device), use_cache=True), "cache", None)
    kinds = {type(layer).__name__ for layer in getattr(cache, "layers", [])}
    if kinds != {"DynamicLayer"} or getattr(lm.config, "window_size", None):
        return False
    plain = img_hidden(lm, img, texts)
    error = (img_hidden_after(lm, img, read_paragraphs(lm, texts)) - plain).norm() / plain.norm()
    return bool(error < (1e-3 if lm.dtype == torch.float32 else 0.1))
