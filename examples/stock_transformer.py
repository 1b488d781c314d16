"""L_N and L_W in a standard `nn.Transformer` loop, on a toy task: copy a sequence of numbers.

Each number has two token ids. L_N sees only the first; L_W teaches the model the second.
"""

import torch
from torch import nn

from conmt_kernels import FusedAdam, linear_cross_entropy, linear_kl_loss

NUMBER_COUNT, LENGTH, HIDDEN_SIZE = 10, 4, 32


class Model(nn.Module):
    def __init__(self):
        super().__init__()
        self.embedding = nn.Embedding(2 * NUMBER_COUNT + 1, HIDDEN_SIZE)
        self.positions = nn.Parameter(torch.randn(LENGTH, HIDDEN_SIZE))
        self.transformer = nn.Transformer(HIDDEN_SIZE, 4, 1, 1, 64, dropout=0.0, batch_first=True)
        self.output = nn.Linear(HIDDEN_SIZE, NUMBER_COUNT)

    def forward(self, x, y):
        """Return hidden states, not logits: the losses apply `self.output` themselves."""
        previous = nn.functional.pad(y[:, :-1], (1, 0), value=2 * NUMBER_COUNT)
        causal_mask = nn.Transformer.generate_square_subsequent_mask(LENGTH)
        source, target = (self.embedding(ids) + self.positions for ids in (x, previous))
        return self.transformer(source, target, tgt_mask=causal_mask)


def train(consistency_weight):
    """Train a model, and return its accuracy on the second token ids."""
    torch.manual_seed(0)
    model = Model()
    optimizer = FusedAdam(model.parameters(), lr=3e-3)
    weight, bias = model.output.weight, model.output.bias
    for _ in range(300):
        x = y = torch.randint(NUMBER_COUNT, (32, LENGTH))
        paraphrase = x + NUMBER_COUNT * torch.randint(2, x.shape)

        hidden = model(x, y)
        nll = linear_cross_entropy(hidden, weight, y, bias=bias, label_smoothing=0.1)
        # The teacher is the model itself on the original source; no gradient reaches it.
        kl = linear_kl_loss(
            model(paraphrase, y), weight, hidden, weight, bias=bias, teacher_bias=bias
        )

        optimizer.zero_grad()
        (nll + consistency_weight * kl).backward()
        optimizer.step()
    y = torch.randint(NUMBER_COUNT, (500, LENGTH))
    return (model.output(model(y + NUMBER_COUNT, y)).argmax(-1) == y).float().mean().item()


if __name__ == "__main__":
    print(f"accuracy on paraphrases: {train(0.0):.0%} with L_N, {train(0.5):.0%} with L_N and L_W")
