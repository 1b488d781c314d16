"""A padded pre-norm Transformer and a parallel decoder, in PyTorch."""

import torch
from eager_batches import PAD_ID
from torch import nn
from torch.nn import functional


class Layer(nn.Module):
    def __init__(self, job, is_decoder):
        super().__init__()
        hidden_size = job.width
        self.head_count = job.heads
        self.norms = nn.ModuleList(nn.LayerNorm(hidden_size) for _ in range(2 + is_decoder))
        self.qkv = nn.Linear(hidden_size, 3 * hidden_size)
        self.out = nn.Linear(hidden_size, hidden_size)
        if is_decoder:
            self.query = nn.Linear(hidden_size, hidden_size)
            self.key_value = nn.Linear(hidden_size, 2 * hidden_size)
            self.cross_out = nn.Linear(hidden_size, hidden_size)
        self.up = nn.Linear(hidden_size, job.feed_forward)
        self.down = nn.Linear(job.feed_forward, hidden_size)
        self.dropout = nn.Dropout(job.dropout)

    def attend(self, qkv, mask):
        q, k, v = (tensor.unflatten(-1, (self.head_count, -1)).transpose(1, 2) for tensor in qkv)
        attended = functional.scaled_dot_product_attention(q, k, v, mask, is_causal=mask is None)
        return attended.transpose(1, 2).flatten(2)

    def forward(self, x, mask, memory=None, memory_mask=None):
        x = x + self.dropout(self.out(self.attend(self.qkv(self.norms[0](x)).chunk(3, -1), mask)))
        if memory is not None:
            qkv = self.query(self.norms[2](x)), *self.key_value(memory).chunk(2, -1)
            x = x + self.dropout(self.cross_out(self.attend(qkv, memory_mask)))
        return x + self.dropout(self.down(self.dropout(self.up(self.norms[1](x)).relu())))


class Stack(nn.Module):
    def __init__(self, job, layer_count, is_decoder):
        super().__init__()
        self.layers = nn.ModuleList(Layer(job, is_decoder) for _ in range(layer_count))
        self.norm, self.dropout = nn.LayerNorm(job.width), nn.Dropout(job.dropout)
        angles = torch.arange(1024)[:, None] / 10000 ** (torch.arange(0, job.width, 2) / job.width)
        self.register_buffer("positions", torch.cat([angles.sin(), angles.cos()], 1))

    def forward(self, embeddings, *context):
        x = self.dropout(embeddings + self.positions[: embeddings.shape[1]])
        for layer in self.layers:
            x = layer(x, *context)
        return self.norm(x)


def create_key_mask(ids):
    return (ids != PAD_ID)[:, None, None]


def gather_states(states, selection):
    return states.flatten(0, 1).index_select(0, selection.indices)


def compute_cross_entropy(hidden, weight, labels, smoothing=0.0):
    logits = (hidden @ weight.T).float()
    return functional.cross_entropy(logits, labels, label_smoothing=smoothing)


class Model(nn.Module):
    def __init__(self, job, with_reconstructor):
        super().__init__()
        self.embedding = nn.Parameter(torch.randn(job.vocabulary, job.width) * job.width**-0.5)
        self.mask_vector = nn.Parameter(torch.randn(job.width))
        self.encoder, self.decoder = Stack(job, job.layers, False), Stack(job, job.layers, True)
        self.reconstructor = Stack(job, 4, True) if with_reconstructor else None

    def embed(self, ids):
        return functional.embedding(ids.clamp_min(0), self.embedding) * len(self.mask_vector) ** 0.5

    def encode(self, x):
        return self.encoder(self.embed(x), create_key_mask(x))

    def decode(self, memory, x, y, y_tokens):
        """Return only the states of `y_tokens`, so that no logits are computed for padding."""
        previous = functional.pad(self.embed(y[:, :-1]), (0, 0, 1, 0))
        return gather_states(self.decoder(previous, None, memory, create_key_mask(x)), y_tokens)

    def reconstruct(self, memory, x, text, is_masked):
        embeddings = torch.where(is_masked[..., None], self.mask_vector, self.embed(text))
        return self.reconstructor(embeddings, create_key_mask(text), memory, create_key_mask(x))
