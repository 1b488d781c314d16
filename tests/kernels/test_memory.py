import resource
import sys

import pytest
import torch

import conmt_kernels as ops
import reference
from conmt_kernels.memory import allocate_tensor


@pytest.mark.skipif(sys.platform != "linux", reason="the cache exists only on Linux")
def test_a_freed_buffer_is_reused_without_page_faults():
    def count_page_faults():
        before = resource.getrusage(resource.RUSAGE_SELF).ru_minflt
        allocate_tensor(torch.empty(0), 10_000_000).fill_(1)  # malloc would unmap 40 MB
        return resource.getrusage(resource.RUSAGE_SELF).ru_minflt - before

    assert min(count_page_faults() for _ in range(3)) < 1000


def test_mapping_cache_does_not_reuse_referenced_memory():
    labels = torch.randint(8001, (1100,))  # over 32 MB of unaligned rows: non-temporal stores
    retained = []
    for _ in range(3):
        logits = torch.randn(1100, 8001, requires_grad=True)
        ops.cross_entropy(logits, labels).backward()
        (exact,) = reference.copy_to_float64(logits)
        reference.compute_loss(exact, None, labels).backward()
        assert reference.compute_relative_error(logits.grad, exact.grad) < 1e-6
        if not retained:
            retained = logits.grad[500:], exact.grad[500:]  # only a view keeps this one alive
    assert reference.compute_relative_error(*retained) < 1e-6
