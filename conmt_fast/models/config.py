"""The sizes of a Transformer."""

from dataclasses import dataclass
from typing import NamedTuple, Self

from conmt_fast.config.options import ModelOptions
from conmt_fast.runtime.errors import UserError

# encoder_layers, decoder_layers, hidden_size, head_count, ffn_dim
ARCHITECTURES = {
    "tiny": (4, 4, 128, 4, 256),
    "base": (6, 6, 512, 8, 2048),
    "big": (6, 6, 1024, 16, 4096),
    "deep": (30, 6, 512, 8, 2048),
}


class DropoutConfig(NamedTuple):
    residual: float = 0.0  # on embeddings and on each sublayer's output
    feed_forward: float = 0.0


NO_DROPOUT = DropoutConfig()


@dataclass(frozen=True)
class ModelConfig:
    vocab_size: int
    encoder_layers: int
    decoder_layers: int
    hidden_size: int
    head_count: int
    ffn_dim: int
    pre_norm: bool
    use_dlcl: bool = False  # each encoder layer reads a learned sum of all layers below it
    length_class_count: int = 0  # of Mask-Predict's length prediction
    adapter_rank: int = 0  # of LoRA, if only adapters are trained

    @classmethod
    def from_options(cls, options: ModelOptions, vocab_size: int) -> Self:
        if options.arch is None:
            raise UserError("the run's config.toml names no arch; restore it from a copy")
        encoder_layers, decoder_layers, arch_size, arch_heads, ffn_dim = ARCHITECTURES[options.arch]
        hidden_size = options.width or arch_size
        head_counts = range(min(arch_heads, hidden_size // 32), 0, -1)
        return cls(
            vocab_size,
            encoder_layers,
            decoder_layers,
            hidden_size,
            head_count=next(count for count in head_counts if hidden_size % (8 * count) == 0),
            ffn_dim=ffn_dim * hidden_size // arch_size,
            pre_norm=options.norm == "pre",
            use_dlcl=options.arch == "deep",
        )

    @property
    def padded_vocab_size(self) -> int:
        """A multiple of 64, for tensor cores. The padding classes never occur."""
        return -(-(self.vocab_size + self.length_class_count) // 64) * 64
