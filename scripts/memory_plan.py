"""Calculates a GPU's memory and traffic for docs/scaling.md. It needs no GPU, and measures none.

Activations are the tensors that the `cuda` back end's layers save for autograd, counted in fp16
on the meta device.
"""

import numpy as np
import torch

from conmt_fast.config.options import TrainConfig
from conmt_fast.data.corpus import PackedSequences
from conmt_fast.data.tokens import move_to_device, pack_source
from conmt_fast.models.builtin import ParallelDecoder, Transformer
from conmt_fast.models.config import DropoutConfig, ModelConfig
from conmt_kernels import default_backend
from conmt_kernels.backends.cuda import CudaBackend

META, TOKEN_COUNT, GB = torch.device("meta"), 4096, 1e9
USABLE_BYTES = 14 * GB  # of a 16 GB card, less the context, NCCL and fragmentation
LOGIT_CHUNK_BYTES = 2**26 * 2


def create_tokens(token_count):
    sentences = PackedSequences(np.zeros(token_count, int), np.full(token_count // 32, 32))
    return move_to_device(pack_source(sentences, token_count), META)


def count_saved_bytes(function, modules):
    storages = {}

    def record_storage(tensor):
        storages[tensor.untyped_storage()._cdata] = tensor.untyped_storage()
        return tensor

    with torch.autograd.graph.saved_tensors_hooks(record_storage, lambda tensor: tensor):
        function()
    weights = {p.untyped_storage()._cdata for module in modules for p in module.parameters()}
    return sum(storage.nbytes() for key, storage in storages.items() if key not in weights)


def compute_rows(arch):
    config = ModelConfig.from_options(TrainConfig(arch=arch), 32_000)
    x, both = create_tokens(TOKEN_COUNT), create_tokens(2 * TOKEN_COUNT)
    with META:
        modules = (
            Transformer(config, DropoutConfig(0.1)).half(),
            ParallelDecoder(config).half(),
        )
    model, reconstructor = modules
    param_count, extra_param_count = (
        sum(p.numel() for p in module.parameters()) for module in modules
    )
    forward_pass = count_saved_bytes(lambda: model.decode(model.encode(x), x), modules)
    encoder = count_saved_bytes(lambda: model.encode(x), modules)
    reconstruction = count_saved_bytes(
        lambda: reconstructor(model, model.encode(both), both), modules
    )
    # The student and the teacher each have a logit chunk and an fp32 output weight gradient.
    workspace = 2 * LOGIT_CHUNK_BYTES + 2 * 4 * config.padded_vocab_size * config.hidden_size
    literal_count = param_count + extra_param_count
    literal_state = 28 * literal_count + 2 * param_count

    # θ, its gradient and two moments in fp32, and a copy in fp16: 18 bytes. θ' adds 10.
    for name, weights, state, activations in (
        ("plain", param_count, 18 * param_count, forward_pass),
        ("CAML, default", param_count, 28 * param_count, 2 * forward_pass),
        ("CAML, literal", literal_count, literal_state, reconstruction + forward_pass - encoder),
    ):
        max_tokens = (
            int((USABLE_BYTES - state - workspace) / activations * TOKEN_COUNT) // 512 * 512
        )
        memory = (f"{amount / GB:.1f}" for amount in (state + workspace, activations))
        traffic = (f"{2 * (n - 1) / n * 4 * weights / GB:.2f}" for n in (4, 64))
        yield f"`{arch}`, {name}", f"{weights / 1e6:.0f}M", *memory, f"{max_tokens:,}", *traffic


if __name__ == "__main__":
    CudaBackend.get_unavailable_reason = CudaBackend.run = lambda *_: None
    with default_backend("cuda"):
        for row in (*compute_rows("base"), *compute_rows("big")):
            print(f"| {' | '.join(row)} |")
