import math

import pytest
import torch

from conmt_fast.config.devices import use_hardware
from conmt_fast.config.options import DeviceOptions
from conmt_fast.runtime.devices import read_cpu_quota


def test_cudnn_attention_is_disabled_only_inside_use_hardware():
    with use_hardware(DeviceOptions()):
        assert not torch.backends.cuda.cudnn_sdp_enabled()
    assert torch.backends.cuda.cudnn_sdp_enabled()


@pytest.mark.parametrize(
    "files, core_count",
    [
        ({"cpu.max": "150000 100000\n"}, 1.5),
        ({"cpu.max": "max 100000\n"}, math.inf),
        ({"cpu/cpu.cfs_quota_us": "200000\n", "cpu/cpu.cfs_period_us": "100000\n"}, 2),
        ({"cpu/cpu.cfs_quota_us": "-1\n", "cpu/cpu.cfs_period_us": "100000\n"}, math.inf),
        ({}, math.inf),
    ],
)
def test_a_containers_quota_is_read(files, core_count, tmp_path):
    (tmp_path / "cpu").mkdir()
    for name, text in files.items():
        (tmp_path / name).write_text(text)
    assert read_cpu_quota(tmp_path) == core_count
