"""Has a writer learnt to look? Score rows that it was not trained on: with their own pictures, then with others'.

val_loss_shuffled - val_loss is what the right picture is worth, in nats a token. Near 0, the prefix is being ignored.
"""

from mindseye.console import batches
from mindseye.formats.arrays import Features
from mindseye.models.hardware import to_device
from mindseye.networks.inlg import Example, Writer

import torch
import torch.nn.functional as F


@torch.no_grad()
def nats_a_token(writer: Writer, examples: list[Example], features: Features | None, batch_size: int) -> float:
    """Without smoothing, so that it is the LM's real surprise."""
    total = torch.zeros((), device=writer.lm.device)
    for batch in batches(examples, batch_size, "validating"):
        v = to_device(features[[example.row for example in batch]], writer.lm.device) if features else None
        logits, labels, _ = writer(batch, v)
        total += F.cross_entropy(logits.float(), labels, reduction="sum")
    return total.item() / sum(len(example.target) for example in examples)


def val_losses(writer: Writer, examples: list[Example], features: Features | None, batch_size: int) -> dict[str, float]:
    was_training = writer.training
    writer.eval()  # no dropout
    losses = {"val_loss": nats_a_token(writer, examples, features, batch_size)}
    if features:
        losses["val_loss_shuffled"] = nats_a_token(writer, examples, features.shuffled(), batch_size)
    writer.train(was_training)
    return losses
