"""Trains a small transformer twice from the same start: in float32, and in an H100's fp8.

Each token is one more than the token two places back, but for one in ten, which is random. So
the model needs attention, and its loss cannot fall to zero.
"""

from contextlib import nullcontext

import torch
from torch import nn

import fakelowp as fl
from fakelowp.torch import emulate

VOCABULARY, LENGTH, WIDTH, BATCH, STEPS = 8, 12, 32, 16, 80


class Transformer(nn.Module):
    def __init__(self):
        super().__init__()
        self.tokens = nn.Embedding(VOCABULARY, WIDTH)
        self.positions = nn.Parameter(torch.randn(LENGTH, WIDTH))
        self.layer = nn.TransformerEncoderLayer(
            WIDTH, 4, 4 * WIDTH, dropout=0, batch_first=True, norm_first=True
        )
        self.head = nn.Linear(WIDTH, VOCABULARY)
        self.mask = nn.Transformer.generate_square_subsequent_mask(LENGTH)

    def forward(self, tokens):
        x = self.tokens(tokens[:, :-1]) + self.positions
        logits = self.head(self.layer(x, self.mask, is_causal=True))
        return nn.functional.cross_entropy(logits.flatten(0, 1), tokens[:, 1:].flatten())


def sequences(count):
    tokens = torch.randint(VOCABULARY, (count, LENGTH + 1))
    for i in range(2, LENGTH + 1):
        follows = torch.rand(count) > 0.1
        tokens[follows, i] = (tokens[follows, i - 2] + 1) % VOCABULARY
    return tokens


def train(arithmetic):
    """The loss on sequences that the model has not seen."""
    torch.manual_seed(0)
    model, batches, unseen = Transformer(), sequences(STEPS * BATCH).split(BATCH), sequences(256)
    optimizer = torch.optim.AdamW(model.parameters(), lr=0.02)
    schedule = torch.optim.lr_scheduler.OneCycleLR(optimizer, 0.02, total_steps=STEPS)
    with arithmetic:
        for batch in batches:
            optimizer.zero_grad()
            model(batch).backward()
            optimizer.step()
            schedule.step()
        return model(unseen).item()


if __name__ == "__main__":
    in_float32 = train(nullcontext())
    in_fp8 = train(emulate(fl.get_profile("h100").quantized("fp8-train", skip="head"), strict=True))
    print(f"loss in float32 {in_float32:.3f}, in fp8 {in_fp8:.3f}: {in_fp8 / in_float32 - 1:+.1%}")
