"""`meta_step` on a model with gradient checkpointing."""

import pytest
import torch
from torch import nn
from torch.utils.checkpoint import checkpoint

from conmt_fast import api

INNER_LR = 0.5


class Layer(nn.Module):
    def __init__(self):
        super().__init__()
        self.linear = nn.Linear(8, 8)

    def forward(self, x):
        hidden = self.linear(x).tanh()
        return nn.functional.scaled_dot_product_attention(hidden, hidden, x)


class Network(nn.Module):
    def __init__(self, reentrant):
        super().__init__()
        self.layers = nn.ModuleList([Layer(), Layer()])
        self.reentrant = reentrant

    def forward(self, x):
        return checkpoint(self.layers[1], self.layers[0](x), use_reentrant=self.reentrant)


def compute_reference_loss(weights, x):
    for weight, bias in (weights[:2], weights[2:]):
        hidden = (x @ weight.T + bias).tanh()
        x = (hidden @ hidden.mT / 8**0.5).softmax(-1) @ x
    return x.square().sum()


@pytest.mark.parametrize("second_order", [False, True])
def test_checkpointing_changes_no_gradient(second_order):
    model = Network(reentrant=False).double()
    *inner, outer = torch.randn(3, 2, 1, 5, 8, dtype=torch.float64)
    losses = [lambda m, x=x: m(x).square().sum() for x in (*inner, outer)]
    adapted = api.meta_step(model, losses[:2], losses[2], INNER_LR, second_order=second_order)
    (adapted + losses[0](model)).backward()

    theta = weights = [param.detach().requires_grad_() for param in model.parameters()]
    for x in inner:
        grads = torch.autograd.grad(
            compute_reference_loss(weights, x), weights, create_graph=second_order
        )
        weights = [weight - INNER_LR * grad for weight, grad in zip(weights, grads, strict=True)]
    expected = torch.autograd.grad(
        compute_reference_loss(weights, outer) + compute_reference_loss(theta, inner[0]), theta
    )
    torch.testing.assert_close([param.grad for param in model.parameters()], list(expected))


def test_reentrant_checkpointing_raises():
    def compute_loss(model):
        return model(torch.ones(1, 1, 2, 8)).sum()

    with pytest.raises(api.UserError, match="use_reentrant=False"):
        api.meta_step(Network(reentrant=True), [compute_loss], compute_loss, INNER_LR)
