"""A float64 Transformer as the papers state it, over one sentence at a time."""

import math

import torch
from torch.nn import functional


class ReferenceModel:
    def __init__(self, weights, config):
        self.weights, self.config = weights, config

    def linear(self, name, x):
        return x @ self.weights[f"{name}.weight"].T + self.weights[f"{name}.bias"]

    def norm(self, name, x):
        weight, bias = self.weights[f"{name}.weight"], self.weights[f"{name}.bias"]
        return functional.layer_norm(x, x.shape[-1:], weight, bias)

    def attend(self, name, x, encoder_states, causal):
        if encoder_states is None:
            q, k, v = self.linear(f"{name}.query_key_value", x).chunk(3, -1)
        else:
            q, (k, v) = (
                self.linear(f"{name}.query", x),
                self.linear(f"{name}.key_value", encoder_states).chunk(2, -1),
            )
        q, k, v = (t.unflatten(1, (self.config.head_count, -1)).transpose(0, 1) for t in (q, k, v))
        scores = q @ k.transpose(1, 2) / math.sqrt(q.shape[-1])
        if causal:
            scores = scores + torch.full_like(scores, -math.inf).triu(1)
        return self.linear(f"{name}.out", (scores.softmax(-1) @ v).transpose(0, 1).flatten(1))

    def run_sublayer(self, layer, sublayer_name, x, encoder_states, causal):
        if sublayer_name == "feed_forward":
            return self.linear(
                f"{layer}.{sublayer_name}.down",
                self.linear(f"{layer}.{sublayer_name}.up", x).relu(),
            )
        if sublayer_name == "attention":
            return self.attend(f"{layer}.{sublayer_name}", x, None, causal)
        return self.attend(f"{layer}.{sublayer_name}", x, encoder_states, False)

    def run_stack(self, name, vectors, encoder_states=None, causal=False):
        half = self.config.hidden_size // 2
        angles = torch.arange(len(vectors)).double()[:, None] / 10000 ** (
            torch.arange(half).double() / half
        )
        x = vectors + torch.cat([angles.sin(), angles.cos()], 1)
        sublayers = [
            "attention",
            *["cross_attention"] * (encoder_states is not None),
            "feed_forward",
        ]
        norm_name, index = f"{name}.opening", 0
        outputs = [self.norm(norm_name, x)] if f"{name}.mixing" in self.weights else None
        while f"{name}.layers.{index}.attention.out.bias" in self.weights:
            layer, index = f"{name}.layers.{index}", index + 1
            for sublayer_name in sublayers:
                if self.config.pre_norm:
                    x = x + self.run_sublayer(
                        layer, sublayer_name, self.norm(norm_name, x), encoder_states, causal
                    )
                    norm_name = f"{layer}.after_{sublayer_name}"
                else:
                    x = self.norm(
                        f"{layer}.after_{sublayer_name}",
                        x + self.run_sublayer(layer, sublayer_name, x, encoder_states, causal),
                    )
            if outputs:  # DLCL
                outputs.append(self.norm(norm_name, x))
                x = sum(map(torch.mul, self.weights[f"{name}.mixing"][index - 1], outputs))
                norm_name = f"{name}.after_mixing.{index - 1}"
        return self.norm(norm_name, x) if self.config.pre_norm else x

    def embed(self, ids):
        """An id of None is a token that cutoff zeroed."""
        table = self.weights["embedding"] * math.sqrt(self.config.hidden_size)
        rows = [0 * table[0] if token is None else table[token] for token in ids]
        return torch.stack(rows) if rows else table[:0]

    def classify(self, hidden):
        return (hidden @ self.weights["embedding"].T).log_softmax(-1)

    def log_probs(self, x, y):
        """Return the distribution of each token of y, given x and the preceding tokens."""
        previous = functional.pad(self.embed(y[:-1]), (0, 0, 1, 0))
        return self.classify(
            self.run_stack(
                "decoder", previous, self.run_stack("encoder", self.embed(x)), causal=True
            )
        )

    def all_log_probs(self, xs, ys):
        return torch.cat([self.log_probs(x, y) for x, y in zip(xs, ys, strict=True)])

    def filled_log_probs(self, decoder, x, text, masked):
        vectors = torch.where(
            masked[:, None], self.weights[f"{decoder}.mask_vector"], self.embed(text)
        )
        return self.classify(
            self.run_stack(f"{decoder}.decoder", vectors, self.run_stack("encoder", self.embed(x)))
        )

    def length_log_probs(self, x):
        end = self.run_stack("encoder", self.embed(x))[-1]
        return self.classify(
            self.linear("length_head.down", self.linear("length_head.up", end).relu())
        )

    def compute_reconstruction_terms(self, inputs, outputs):
        terms = []
        for a, b in zip(inputs, outputs, strict=True):
            masked = torch.tensor([token in a for token in b[:-1]] + [False])
            log_probs = self.filled_log_probs("reconstructor", a, b, masked)
            terms += [-log_probs[i, b[i]] for i in range(len(b)) if masked[i]]
        return terms


def compute_nll(log_probs, ys, smoothing=0.1):
    labels = torch.tensor([token for y in ys for token in y])
    return functional.cross_entropy(log_probs, labels, label_smoothing=smoothing, reduction="sum")


def compute_kl(log_q, log_p):
    return (log_q.exp() * (log_q - log_p)).sum()
