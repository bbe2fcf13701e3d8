"""A picture's captions in one sequence, so that its prefix is computed and read once. It changes no logit.

    sequence     [ prefix c ][ caption 1 ][ caption 2 ] ...
    positions      0 ... 19    20, 21 ...   20, 21 ...       each caption goes on from the prefix,
    attends to     c           c and 1      c and 2          and sees no other caption

In BART and T5 the encoder reads the prefix, and the decoder's sequence is the captions alone.
"""

from contextlib import ExitStack
from itertools import batched, groupby
from statistics import median_low

from mindseye.formats.rows import Row
from mindseye.models.hardware import to_device
from mindseye.networks.inlg import Example, Prediction, Writer

import torch
from torch import Tensor

FAMILIES = ("gpt2", "bart", "t5")  # another LM may count positions in its own way, so it reads a caption at a time
MOST = 8  # captions in one sequence
FEWEST_PICTURES = 8  # in a batch. With three, a short run's val_loss is 0.1 worse


def captions_together(rows: list[Row], batch_size: int) -> int:
    """As many as the usual picture has, if a batch then keeps enough pictures. A small batch needs all its variety."""
    usual = min(median_low(len(row.references) for row in rows), MOST)
    return usual if batch_size >= usual * FEWEST_PICTURES else 1


def layout(shared: int, lengths: list[int]) -> tuple[list[int], list[int], list[int]]:
    """Of one sequence: each column's caption (0 is the shared part), each one's position, and the scored columns."""
    owners, positions, scored = [0] * shared, list(range(shared)), []
    for caption, length in enumerate(lengths, start=1):
        if shared:  # its last column predicts every caption's first token
            scored.append(shared - 1)
        scored += range(len(owners), len(owners) + length)
        owners += [caption] * length
        positions += range(shared, shared + length)
    return owners, positions, scored


def attention_mask(owners: Tensor) -> Tensor:
    """(sequences, columns) -> (sequences, 1, columns, columns), which is added to every head's attention scores."""
    reader, read = owners[:, :, None], owners[:, None, :]
    may_attend = ((read == reader) | (read == 0)).tril()
    return torch.where(may_attend, 0.0, -torch.inf)[:, None]


class PackingWriter(Writer):
    together = 1  # captions in a sequence, at most

    def groups(self, examples: list[Example]) -> list[list[int]]:
        """The places of the examples that share a sequence. They are neighbours, and of one row."""
        by_row = [list(places) for _, places in groupby(range(len(examples)), lambda i: examples[i].row)]
        return [list(group) for places in by_row for group in batched(places, self.together)]

    def forward(self, batch: list[Example], v: Tensor | None) -> Prediction:
        family = self.lm.config.model_type
        if self.together == 1 or family not in FAMILIES or v is None:
            return super().forward(batch, v)
        groups = self.groups(batch)
        v = v[to_device([group[0] for group in groups], v.device)]  # (captions, clip_width) -> (sequences, clip_width)
        contexts = [batch[group[0]].context for group in groups]

        start = [self.lm.config.decoder_start_token_id] if self.seq2seq else []
        tokens, owners, positions, scored = [], [], [], []
        for i, (group, context) in enumerate(zip(groups, contexts, strict=True)):
            captions = [start + batch[place].target[:-1] for place in group]
            shared = 0 if self.seq2seq else self.prefix + len(context)
            own_owners, own_positions, columns = layout(shared, [len(caption) for caption in captions])
            tokens.append([token for caption in captions for token in caption])
            owners.append(own_owners)
            positions.append(own_positions)
            scored += [(i, column) for column in columns]
        mask, position_ids = attention_mask(self.padded(owners)[0]), self.padded(positions)[0]

        if not self.seq2seq:
            x, _ = self.embed([context + own for context, own in zip(contexts, tokens, strict=True)], v)
            return self.predict(batch, dict(inputs_embeds=x, attention_mask=mask, position_ids=position_ids), scored)

        x, is_context = self.embed(contexts, v)
        inputs = {"inputs_embeds": x, "attention_mask": is_context}
        inputs |= {"decoder_input_ids": self.padded(tokens)[0], "decoder_attention_mask": mask}
        with ExitStack() as hooks:
            if family == "bart":  # it takes no positions, so we pick ours from its 0, 1, 2 ... T5 needs only distances
                table = self.lm.get_decoder().embed_positions
                hooks.enter_context(table.register_forward_hook(lambda _, __, in_order: in_order[0, position_ids]))
            return self.predict(batch, inputs, scored)
