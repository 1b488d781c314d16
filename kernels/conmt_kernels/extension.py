"""Load the compiled extension, and make it use torch's thread pool."""

import ctypes
import importlib
from typing import Any

import torch

try:
    native: Any = importlib.import_module("conmt_kernels._native")
except ImportError as error:
    raise ImportError(
        f"the C++ extension of conmt-fast failed to load ({error}); "
        "build it with `pip install .` in the checkout"
    ) from error

_parallel_for = ctypes.CDLL(torch._C.__file__).torch_parallel_for
native.use_thread_pool(ctypes.cast(_parallel_for, ctypes.c_void_p).value)

# `Dtype` in csrc/common/types.h.
DTYPE_CODES = {torch.float32: 0, torch.bfloat16: 1, torch.float16: 2}
native.DTYPE_CODES.update(DTYPE_CODES)
