"""CAML's meta step in a custom model and training loop: a toy translator that reverses numbers."""

import copy

import torch
from torch import nn

from conmt_fast.api import meta_step
from conmt_kernels import FusedAdam, cross_entropy, kl_loss

torch.manual_seed(0)
layers = nn.Embedding(20, 16), nn.Flatten(), nn.Linear(64, 40), nn.Unflatten(1, (4, 10))
model = nn.Sequential(*layers)
optimizer = FusedAdam(model.parameters(), lr=0.01)
y = torch.randint(10, (256, 4))
x = y.flip(1)


def sample_paraphrase():  # n + 10 is a synonym of n, which the labeled sources never use
    return x + 10 * torch.randint(2, x.shape)


def create_kl_loss(paraphrase, teacher_logits):
    return lambda fast: kl_loss(fast(paraphrase), teacher_logits)


for step in range(200):
    if step == 100:  # stage 1 ends
        teacher = copy.deepcopy(model)
    loss = cross_entropy(model(x), y)
    if step >= 100:
        inner = [create_kl_loss(sample_paraphrase(), teacher(x)) for _ in range(2)]
        outer = create_kl_loss(sample_paraphrase(), teacher(x))
        loss = loss + 0.5 * meta_step(model, inner, outer, 0.001)
    optimizer.zero_grad()
    loss.backward()
    optimizer.step()

for name, trained in (("baseline", teacher), ("CAML", model)):
    print(f"{name}: {(trained(x + 10).argmax(-1) == y).float().mean():.0%} accuracy on synonyms")
