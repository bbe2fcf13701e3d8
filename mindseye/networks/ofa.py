"""OFA (Wang et al., 2022) draws a picture as a translator writes a sentence: one token after another.

A picture is 32 x 32 codes, each one of 8,192 patches that a VQGAN can paint. The encoder reads the prompt, and the
decoder writes the codes in reading order. Start at `sample`, at the end of this file.

It is a pre-norm transformer with extra norms and a gain for each head. Positions are never added to the tokens. They
enter as a bias on the attention scores: an absolute part, plus a table for each layer indexed by relative place.
The attributes have the checkpoint's names.
"""

import math
from typing import cast

from mindseye.console import Refusal

import torch
import torch.nn.functional as F
from torch import Tensor, nn

BEGIN, PAD, FIRST_CODE, CODES = 0, 1, 50265, 8192
GRID, TABLE = 32, 42  # the picture is 32 codes wide; the tables of positions are 42


def token_bucket(offset: Tensor) -> Tensor:
    """Near offsets have a bucket each, and far ones share, on a logarithmic scale."""
    distance = offset.abs()
    way_out = torch.log(distance.clamp(min=128) / 128) / math.log(1023 / 128)  # from 0 at 128 to 1 at 1,023
    far = 128 + torch.ceil(way_out * 127).long()
    return 255 + torch.where(distance <= 128, offset, offset.sign() * far)  # from 0 to 510


def image_places(steps: int) -> tuple[Tensor, Tensor]:
    """Each step's position, and each pair of steps' relative cell. A step lies where its input code does."""
    before = torch.arange(steps) - 1
    row, column = before // GRID, before % GRID
    position = 1 + TABLE * row + column
    rows_apart = row[:, None] - row + TABLE - 1  # (steps, steps), shifted to start at 0
    columns_apart = column[:, None] - column + TABLE - 1
    cell = rows_apart * (2 * TABLE - 1) + columns_apart
    position[0], cell[0, :], cell[:, 0], cell[0, 0] = 0, 6889, 6890, 6891  # the begin token lies outside the grid
    return position, cell


def split(x: Tensor, heads: int) -> Tensor:
    return x.unflatten(-1, (heads, -1)).transpose(-2, -3)  # (..., length, width) -> (..., heads, length, head width)


def position_bias(queries: Tensor, keys: Tensor, heads: int) -> Tensor:
    """How much each place attends to each other, whatever is in them: (heads, queries, keys)."""
    head_width = keys.shape[-1] / heads
    return split(queries, heads) @ split(keys, heads).mT * (2 * head_width) ** -0.5


class Attention(nn.Module):
    def __init__(self, width: int, heads: int) -> None:
        super().__init__()
        self.q_proj, self.k_proj, self.v_proj, self.out_proj = (nn.Linear(width, width) for _ in range(4))
        self.c_attn = nn.Parameter(torch.ones(heads))  # a gain for each head
        self.heads = heads

    def memory(self, m: Tensor) -> Tensor:
        """The keys and values of what is attended to."""
        return split(torch.stack([self.k_proj(m), self.v_proj(m)]), self.heads)  # (2, rows, heads, length, head width)

    def forward(self, x: Tensor, memory: Tensor, bias: Tensor) -> Tensor:
        q = split(self.q_proj(x), self.heads)
        # 2d, not the usual d: content and position each bring half of the score's variance.
        keys, values = memory
        heads = F.scaled_dot_product_attention(q, keys, values, bias, scale=(2 * q.shape[-1]) ** -0.5)
        heads = heads * self.c_attn[:, None, None]  # (rows, heads, length, head width)
        return self.out_proj(heads.transpose(1, 2).flatten(2))  # (rows, length, width)


class Layer(nn.Module):
    def __init__(self, width: int, heads: int, hidden: int) -> None:
        super().__init__()
        self.self_attn = Attention(width, heads)
        self.fc1, self.fc2 = nn.Linear(width, hidden), nn.Linear(hidden, width)
        self.self_attn_layer_norm, self.final_layer_norm = nn.LayerNorm(width), nn.LayerNorm(width)
        self.ffn_layernorm = nn.LayerNorm(hidden)

    def feed_forward(self, x: Tensor) -> Tensor:
        hidden = F.gelu(self.fc1(self.final_layer_norm(x)))
        return x + self.fc2(self.ffn_layernorm(hidden))


class EncoderLayer(Layer):
    def __init__(self, width: int, heads: int, hidden: int) -> None:
        super().__init__(width, heads, hidden)
        self.attn_ln = nn.LayerNorm(width)

    def forward(self, x: Tensor, bias: Tensor) -> Tensor:
        y = self.self_attn_layer_norm(x)
        x = x + self.attn_ln(self.self_attn(y, self.self_attn.memory(y), bias))
        return self.feed_forward(x)


class DecoderLayer(Layer):
    def __init__(self, width: int, heads: int, hidden: int) -> None:
        super().__init__(width, heads, hidden)
        self.encoder_attn = Attention(width, heads)
        self.self_attn_ln, self.encoder_attn_layer_norm, self.cross_attn_ln = (nn.LayerNorm(width) for _ in range(3))

    def forward(self, x: Tensor, past: Tensor, bias: Tensor, prompt: Tensor, prompt_bias: Tensor) -> Tensor:
        """`past` ends with room for x's own keys and values, which are written there."""
        y = self.self_attn_layer_norm(x)
        past[..., -x.shape[1] :, :] = self.self_attn.memory(y)
        x = x + self.self_attn_ln(self.self_attn(y, past, bias))  # look at the codes so far
        y = self.encoder_attn_layer_norm(x)
        x = x + self.cross_attn_ln(self.encoder_attn(y, prompt, prompt_bias))  # look at the prompt
        return self.feed_forward(x)


class Encoder(nn.Module):
    def __init__(self, width: int, heads: int, hidden: int, layers: int, entangled: bool) -> None:
        super().__init__()
        self.heads, self.entangled = heads, entangled
        self.embed_tokens = nn.Embedding(59457, width)  # words, then image codes, then places; the decoder shares it
        self.type_embedding = nn.Embedding(2, width)  # text or picture
        self.embed_positions = nn.Embedding(1026, width)
        self.layernorm_embedding, self.pos_ln, self.layer_norm = (nn.LayerNorm(width) for _ in range(3))
        self.pos_q_linear, self.pos_k_linear = nn.Linear(width, width), nn.Linear(width, width)
        self.token_rel_pos_table_list = nn.ModuleList(nn.Embedding(511, heads) for _ in range(layers))
        self.layers = nn.ModuleList(EncoderLayer(width, heads, hidden) for _ in range(layers))

    def forward(self, ids: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        """States (rows, length, width), positions (length, width), and the bias that hides padding."""
        places = torch.arange(ids.shape[1], device=ids.device)
        padding = ids == PAD
        x = self.embed_tokens(ids) + self.type_embedding.weight[0]  # (rows, length, width)
        if self.entangled:  # some checkpoints were trained with the positions added after all
            x = x + self.embed_positions(places)
        x = self.layernorm_embedding(x).masked_fill(padding[..., None], 0)

        positions = self.pos_ln(self.embed_positions(places))
        hide = x.new_zeros(ids.shape).masked_fill(padding, -math.inf)[:, None, None]  # (rows, 1, 1, length)
        absolute = position_bias(self.pos_q_linear(positions), self.pos_k_linear(positions), self.heads) + hide
        buckets = token_bucket(places[:, None] - places)
        for layer, table in zip(self.layers, self.token_rel_pos_table_list, strict=True):
            relative = table(buckets).permute(2, 0, 1)  # (heads, length, length)
            x = layer(x, absolute + relative)
        return self.layer_norm(x), positions, hide


class Decoder(nn.Module):
    """Only the weights. Decoding below runs them."""

    def __init__(self, width: int, heads: int, hidden: int, layers: int, entangled: bool) -> None:
        super().__init__()
        self.heads, self.entangled = heads, entangled
        self.embed_image_positions = nn.Embedding(TABLE**2 + 1, width)
        self.code_layernorm_embedding, self.image_pos_ln, self.layer_norm = (nn.LayerNorm(width) for _ in range(3))
        self.self_pos_q_linear, self.self_pos_k_linear = nn.Linear(width, width), nn.Linear(width, width)
        self.cross_pos_q_linear, self.cross_pos_k_linear = nn.Linear(width, width), nn.Linear(width, width)
        self.image_rel_pos_table_list = nn.ModuleList(nn.Embedding(6892, heads) for _ in range(layers))
        self.layers = nn.ModuleList(DecoderLayer(width, heads, hidden) for _ in range(layers))


class OFA(nn.Module):
    def __init__(self, encoder: Encoder, decoder: Decoder) -> None:
        super().__init__()
        self.encoder, self.decoder = encoder, decoder


class Decoding:
    """A batch of pictures being written. All that does not depend on the codes is worked out once, at the start."""

    def __init__(self, ofa: OFA, prompts: Tensor, steps: int = GRID * GRID) -> None:
        decoder = self.decoder = ofa.decoder
        self.embed = ofa.encoder.embed_tokens
        self.done = 0  # steps

        states, prompt_positions, self.hide = ofa.encoder(prompts)
        self.prompts = [cast(DecoderLayer, layer).encoder_attn.memory(states) for layer in decoder.layers]

        places, self.cells = (tensor.to(prompts.device) for tensor in image_places(steps))
        self.raw_positions = decoder.embed_image_positions(places)  # (steps, width)
        positions = decoder.image_pos_ln(self.raw_positions)
        future = positions.new_full((steps, steps), -math.inf).triu(1)  # no code sees a later one
        queries, keys = decoder.self_pos_q_linear(positions), decoder.self_pos_k_linear(positions)
        self.own_bias = position_bias(queries, keys, decoder.heads) + future  # (heads, steps, steps)
        queries, keys = decoder.cross_pos_q_linear(positions), decoder.cross_pos_k_linear(prompt_positions)
        self.prompt_bias = position_bias(queries, keys, decoder.heads)  # (heads, steps, prompt length)

        # Room for every step's keys and values, so that no step has to copy the earlier ones.
        head_width = positions.shape[1] // decoder.heads
        self.past = positions.new_empty(len(decoder.layers), 2, len(prompts), decoder.heads, steps, head_width)

    def __call__(self, ids: Tensor) -> Tensor:
        """Feed the next inputs (rows, n), one step or many. Returns the next codes' logits, (rows, n, 8192)."""
        decoder, end = self.decoder, self.done + ids.shape[1]
        now = slice(self.done, end)
        x = self.embed(ids)  # (rows, n, width)
        if decoder.entangled:
            x = x + self.raw_positions[now]
        x = decoder.code_layernorm_embedding(x)

        prompt_bias = self.prompt_bias[:, now] + self.hide
        for i, layer in enumerate(decoder.layers):
            relative = decoder.image_rel_pos_table_list[i](self.cells[now, :end]).permute(2, 0, 1)  # (heads, n, end)
            bias = self.own_bias[:, now, :end] + relative
            x = layer(x, self.past[i, ..., :end, :], bias[None], self.prompts[i], prompt_bias)
        self.done = end

        code_embeddings = self.embed.weight[FIRST_CODE : FIRST_CODE + CODES]  # the output layer is tied to the input's
        return decoder.layer_norm(x) @ code_embeddings.T


def sample(ofa: OFA, prompts: Tensor, generators: list[torch.Generator], top_k: int = 256) -> Tensor:
    """Codes (rows, 32, 32). Each row draws all its random numbers first, from its own generator."""
    draws = torch.stack([torch.rand(GRID * GRID, generator=generator) for generator in generators]).to(prompts.device)
    decoding = Decoding(ofa, prompts)
    ids = torch.full_like(prompts[:, :1], BEGIN)  # (rows, 1)
    codes = []
    for draw in draws.T:
        logits, candidates = decoding(ids)[:, 0].float().topk(top_k)  # each (rows, 256)
        mass = logits.softmax(-1).cumsum(-1)
        place = torch.searchsorted(mass, draw[:, None] * mass[:, -1:])  # where a uniform draw falls in that mass
        if not mass.isfinite().all():
            raise Refusal("OFA's logits are NaN; use --precision float32")
        codes.append(candidates.gather(1, place))
        ids = codes[-1] + FIRST_CODE
    return torch.cat(codes, dim=1).view(-1, GRID, GRID)
