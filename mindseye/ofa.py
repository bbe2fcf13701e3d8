"""OFA's encoder-decoder (Wang et al., 2022), for drawing: a prompt's tokens in, 32 x 32 image codes out, one at a time.

It is a pre-norm transformer with extra norms and a gain for each head. Positions are never added to the tokens. They
enter as a bias on the attention scores: an absolute part, plus a table for each layer indexed by relative place.
The attributes have the checkpoint's names.
"""

import math
from typing import cast

import torch
import torch.nn.functional as F
from torch import Tensor, nn

BEGIN, PAD, FIRST_CODE, CODES = 0, 1, 50265, 8192
GRID, TABLE = 32, 42  # the picture is 32 codes wide; the tables of positions are 42


def token_bucket(offset: Tensor) -> Tensor:
    """Near offsets have a bucket each, and far ones share, on a logarithmic scale."""
    far = 128 + torch.ceil(torch.log(offset.abs().clamp(min=128) / 128) / math.log(1023 / 128) * 127).long()
    return 255 + torch.where(offset.abs() <= 128, offset, offset.sign() * far)


def image_places(steps: int) -> tuple[Tensor, Tensor]:
    """Each step's position, and each pair of steps' relative cell. A step lies where its input code does."""
    before = torch.arange(steps) - 1
    row, column = before // GRID, before % GRID
    position = 1 + TABLE * row + column
    cell = (row[:, None] - row + TABLE - 1) * (2 * TABLE - 1) + (column[:, None] - column + TABLE - 1)
    position[0], cell[0, :], cell[:, 0], cell[0, 0] = 0, 6889, 6890, 6891  # the begin token lies outside the grid
    return position, cell


def split(x: Tensor, heads: int) -> Tensor:
    return x.unflatten(-1, (heads, -1)).transpose(-2, -3)  # (..., length, width) -> (..., heads, length, head width)


def position_bias(queries: Tensor, keys: Tensor, heads: int) -> Tensor:
    return split(queries, heads) @ split(keys, heads).mT * (2 * keys.shape[-1] / heads) ** -0.5


class Attention(nn.Module):
    def __init__(self, width: int, heads: int) -> None:
        super().__init__()
        self.q_proj, self.k_proj, self.v_proj, self.out_proj = (nn.Linear(width, width) for _ in range(4))
        self.c_attn, self.heads = nn.Parameter(torch.ones(heads)), heads

    def memory(self, m: Tensor) -> Tensor:
        return split(torch.stack([self.k_proj(m), self.v_proj(m)]), self.heads)  # (2, rows, heads, length, head width)

    def forward(self, x: Tensor, memory: Tensor, bias: Tensor) -> Tensor:
        q = split(self.q_proj(x), self.heads)
        # 2d, not the usual d: content and position each bring half of the score's variance.
        o = F.scaled_dot_product_attention(q, memory[0], memory[1], bias, scale=(2 * q.shape[-1]) ** -0.5)
        return self.out_proj((o * self.c_attn[:, None, None]).transpose(1, 2).flatten(2))


class Layer(nn.Module):
    def __init__(self, width: int, heads: int, hidden: int) -> None:
        super().__init__()
        self.self_attn, self.fc1, self.fc2 = Attention(width, heads), nn.Linear(width, hidden), nn.Linear(hidden, width)
        self.self_attn_layer_norm, self.final_layer_norm = nn.LayerNorm(width), nn.LayerNorm(width)
        self.ffn_layernorm = nn.LayerNorm(hidden)

    def feed_forward(self, x: Tensor) -> Tensor:
        return x + self.fc2(self.ffn_layernorm(F.gelu(self.fc1(self.final_layer_norm(x)))))


class EncoderLayer(Layer):
    def __init__(self, width: int, heads: int, hidden: int) -> None:
        super().__init__(width, heads, hidden)
        self.attn_ln = nn.LayerNorm(width)

    def forward(self, x: Tensor, bias: Tensor) -> Tensor:
        y = self.self_attn_layer_norm(x)
        return self.feed_forward(x + self.attn_ln(self.self_attn(y, self.self_attn.memory(y), bias)))


class DecoderLayer(Layer):
    def __init__(self, width: int, heads: int, hidden: int) -> None:
        super().__init__(width, heads, hidden)
        self.encoder_attn = Attention(width, heads)
        self.self_attn_ln, self.encoder_attn_layer_norm, self.cross_attn_ln = (nn.LayerNorm(width) for _ in range(3))

    def forward(self, x: Tensor, past: Tensor, bias: Tensor, prompt: Tensor, prompt_bias: Tensor) -> Tensor:
        """`past` ends with room for x's own keys and values, which are written there."""
        y = self.self_attn_layer_norm(x)
        past[..., -x.shape[1] :, :] = self.self_attn.memory(y)
        x = x + self.self_attn_ln(self.self_attn(y, past, bias))
        x = x + self.cross_attn_ln(self.encoder_attn(self.encoder_attn_layer_norm(x), prompt, prompt_bias))
        return self.feed_forward(x)


class Encoder(nn.Module):
    def __init__(self, width: int, heads: int, hidden: int, layers: int, entangled: bool) -> None:
        super().__init__()
        self.heads, self.entangled = heads, entangled
        self.embed_tokens, self.type_embedding, self.embed_positions = (
            nn.Embedding(n, width) for n in (59457, 2, 1026)
        )
        self.layernorm_embedding, self.pos_ln, self.layer_norm = (nn.LayerNorm(width) for _ in range(3))
        self.pos_q_linear, self.pos_k_linear = nn.Linear(width, width), nn.Linear(width, width)
        self.token_rel_pos_table_list = nn.ModuleList(nn.Embedding(511, heads) for _ in range(layers))
        self.layers = nn.ModuleList(EncoderLayer(width, heads, hidden) for _ in range(layers))

    def forward(self, ids: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        """States (rows, length, width), positions (length, width), and the bias that hides padding."""
        places, padding = torch.arange(ids.shape[1], device=ids.device), ids == PAD
        raw = self.embed_positions(places)
        x = self.layernorm_embedding(self.embed_tokens(ids) + self.type_embedding.weight[0] + self.entangled * raw)
        x, positions = x.masked_fill(padding[..., None], 0), self.pos_ln(raw)
        hide = x.new_zeros(ids.shape).masked_fill(padding, -math.inf)[:, None, None]  # (rows, 1, 1, length)
        absolute = position_bias(self.pos_q_linear(positions), self.pos_k_linear(positions), self.heads) + hide
        buckets = token_bucket(places[:, None] - places)
        for layer, table in zip(self.layers, self.token_rel_pos_table_list, strict=True):
            x = layer(x, absolute + table(buckets).permute(2, 0, 1))
        return self.layer_norm(x), positions, hide


class Decoder(nn.Module):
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


class Canvas:
    """A batch of pictures being decoded. All that does not depend on the codes is worked out once, here."""

    def __init__(self, ofa: OFA, prompts: Tensor, steps: int = GRID * GRID) -> None:
        self.embed, self.decoder, self.done = ofa.encoder.embed_tokens, ofa.decoder, 0
        d, (states, positions, self.hide) = ofa.decoder, ofa.encoder(prompts)
        places, self.cells = (tensor.to(prompts.device) for tensor in image_places(steps))
        self.raw = d.embed_image_positions(places)
        q = d.image_pos_ln(self.raw)
        future = q.new_full((steps, steps), -math.inf).triu(1)
        self.own_bias = position_bias(d.self_pos_q_linear(q), d.self_pos_k_linear(q), d.heads) + future
        self.prompt_bias = position_bias(d.cross_pos_q_linear(q), d.cross_pos_k_linear(positions), d.heads)
        self.prompts = [cast(DecoderLayer, layer).encoder_attn.memory(states) for layer in d.layers]
        self.past = q.new_empty(len(d.layers), 2, len(prompts), d.heads, steps, q.shape[1] // d.heads)

    def __call__(self, ids: Tensor) -> Tensor:
        """Feed the next inputs (rows, n), one step or many. Returns the next codes' logits, (rows, n, 8192)."""
        d, now = self.decoder, slice(self.done, end := self.done + ids.shape[1])
        x = d.code_layernorm_embedding(self.embed(ids) + d.entangled * self.raw[now])
        prompt_bias = self.prompt_bias[:, now] + self.hide
        for layer, table, past, prompt in zip(
            d.layers, d.image_rel_pos_table_list, self.past, self.prompts, strict=True
        ):
            bias = self.own_bias[:, now, :end] + table(self.cells[now, :end]).permute(2, 0, 1)
            x = layer(x, past[..., :end, :], bias[None], prompt, prompt_bias)
        self.done = end
        return d.layer_norm(x) @ self.embed.weight[FIRST_CODE : FIRST_CODE + CODES].T


def sample(ofa: OFA, prompts: Tensor, generators: list[torch.Generator], top_k: int = 256) -> Tensor:
    """Codes (rows, 32, 32). Each row draws all its random numbers first, from its own generator."""
    draws = torch.stack([torch.rand(GRID * GRID, generator=generator) for generator in generators]).to(prompts.device)
    canvas, ids, codes = Canvas(ofa, prompts), torch.full_like(prompts[:, :1], BEGIN), []
    for draw in draws.T:
        logits, candidates = canvas(ids)[:, 0].float().topk(top_k)
        mass = logits.softmax(-1).cumsum(-1)
        codes.append(candidates.gather(1, torch.searchsorted(mass, draw[:, None] * mass[:, -1:])))
        ids = codes[-1] + FIRST_CODE
    return torch.cat(codes, 1).view(-1, GRID, GRID)
