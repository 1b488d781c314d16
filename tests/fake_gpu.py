"""Runs a GPU's kernels and CUDA graphs on the host."""

import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

from conmt_kernels.backends import cuda
from conmt_kernels.backends.targets import Target, list_targets
from factories import CPU

EMULATED = Target("cuda-emulated", "cuda", CPU, cuda.enable_emulation)
GPU_TARGETS = [target for target in list_targets() if target.backend != "cpu"]


class FakeGraph(TorchDispatchMode):
    """Like a CUDA graph, it replays operators and kernel launches, but no Python code."""

    def __init__(self, launches):
        super().__init__()
        self.launches, self.calls, self.replay_count = launches, [], 0

    def __torch_dispatch__(self, op, types, args, kwargs=None):
        assert op is not torch.ops.aten._local_scalar_dense.default, "a host synchronization"
        result = op(*args, **(kwargs or {}))
        self.calls.append((len(self.launches), op, args, kwargs or {}, result))
        return result

    def _run_launches(self, start, stop):
        for backend, primitive, device in self.launches[start:stop]:
            backend.run(primitive, device)
        return stop

    @torch.no_grad()
    def replay(self):
        self.replay_count += 1
        start = 0
        for launch_count, op, args, kwargs, recorded in self.calls:
            start = self._run_launches(start, launch_count)
            result = op(*args, **kwargs)
            for old, new in zip(tree_leaves(recorded), tree_leaves(result), strict=True):
                if isinstance(old, torch.Tensor) and old.data_ptr() != new.data_ptr():
                    old.data.copy_(new)
        self._run_launches(start, None)
