"""Random streams keyed by seed, stage and step, so that a resumed run repeats its draws."""

import zlib
from random import Random

import numpy as np
import torch


def create_numpy_rng(*key: int | str) -> np.random.Generator:
    entropy = [zlib.crc32(item.encode()) if isinstance(item, str) else item for item in key]
    return np.random.default_rng([len(entropy), *entropy])  # numpy ignores trailing zeros


def seed_torch(*key: int | str) -> None:
    torch.manual_seed(create_numpy_rng("torch", *key).integers(2**63))


def create_python_rng(*key: int | str) -> Random:
    """For work on text, which draws one number at a time."""
    return Random(int(create_numpy_rng(*key).integers(2**63)))
