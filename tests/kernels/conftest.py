from contextlib import contextmanager

import pytest
import torch

from conmt_kernels import backends
from conmt_kernels.backends.interface import record_launches
from conmt_kernels.backends.targets import Target, list_targets

TARGETS = [*list_targets(), Target("reference", "reference", torch.device("cpu"))]


@pytest.fixture(params=TARGETS, ids=lambda target: target.name)
def target(request):
    """Run the test on each target, with its device as the default."""
    with request.param.activate():
        # A default device slows every call and breaks torch.compile, so none is set on the CPU.
        if request.param.device.type == "cpu":
            yield request.param
        else:
            with request.param.device:
                yield request.param


@pytest.fixture(params=[torch.float32, torch.bfloat16, torch.float16], ids=["fp32", "bf16", "fp16"])
def dtype(request):
    return request.param


@pytest.fixture
def expect_launches(target):
    """`with expect_launches(*primitives):` fails unless the target launches those it supports."""

    @contextmanager
    def assert_launched(*primitives):
        with torch.autograd.set_multithreading_enabled(False), record_launches() as launches:
            yield
        backend = backends.BACKENDS.get(target.backend)
        launched = {type(launch.primitive) for launch in launches if launch.backend is backend}
        assert backend is None or set(primitives) - set(backend.unsupported_primitives) <= launched

    return assert_launched
