from functools import partial

import pytest
import torch

import factories
from conmt_fast.runtime.errors import UserError
from conmt_fast.training.diagnostics import validate_kernels
from conmt_kernels.backends import cuda, primitives


@pytest.mark.skipif(not cuda.CAN_EMULATE, reason="needs the emulator")
def test_a_wrong_kernel_stops_the_run_and_names_one_that_passes(monkeypatch):
    with cuda.enable_emulation():
        validate_kernels("cuda", factories.FP32, factories.create_model_config())
        validate_kernels.cache_clear()
        run = cuda.CudaBackend.run

        def skip_updates(backend, primitive, device):
            if not isinstance(primitive, primitives.Update):
                run(backend, primitive, device)

        monkeypatch.setattr(cuda.CudaBackend, "run", skip_updates)
        with pytest.raises(UserError, match=r"inner_update_ differs.*--kernels (triton|reference)"):
            validate_kernels("cuda", factories.FP32, factories.create_model_config())


@pytest.mark.skipif(not cuda.CAN_EMULATE, reason="needs the emulator")
def test_the_kernels_are_tested_at_the_models_sizes_and_without_tf32(monkeypatch, request):
    matmul = torch.backends.cuda.matmul
    request.addfinalizer(partial(setattr, matmul, "fp32_precision", matmul.fp32_precision))
    matmul.fp32_precision = "tf32"
    run = cuda.CudaBackend.run
    observed = set()

    def record_launch(backend, primitive, device):
        for field in ("vocab_size", "hidden_size", "head_dim"):
            observed.add((field, getattr(primitive, field, None), matmul.fp32_precision))
        run(backend, primitive, device)

    monkeypatch.setattr(cuda.CudaBackend, "run", record_launch)
    with cuda.enable_emulation():
        validate_kernels(
            "cuda", factories.FP32, factories.create_model_config(vocab_size=70, hidden_size=48)
        )
    sizes = [("vocab_size", 70), ("vocab_size", 128), ("hidden_size", 48), ("head_dim", 24)]
    assert {(*size, "ieee") for size in sizes} <= observed
    assert matmul.fp32_precision == "tf32"
