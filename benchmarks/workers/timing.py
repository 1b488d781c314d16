"""The worker side of run.py's round protocol. On a CPU it needs only the standard library."""

import json
import os
import re
import sys
import time
from collections import deque
from pathlib import Path
from types import SimpleNamespace

_MAX_QUEUED_STEPS = 4


class _Cpu:
    def end_step(self):
        pass

    def synchronize(self):
        pass

    def get_peak_bytes(self):
        status = Path("/proc/self/status").read_text()
        return 1024 * int(re.findall(r"VmHWM:\s+(\d+)", status)[0])


class _Gpu:
    def __init__(self):
        from torch import cuda

        self._cuda = cuda
        self._queued = deque()

    def end_step(self):
        """Bound the number of queued steps, which could otherwise extend a round by minutes."""
        event = self._cuda.Event()
        event.record()
        self._queued.append(event)
        if len(self._queued) > _MAX_QUEUED_STEPS:
            self._queued.popleft().synchronize()

    def synchronize(self):
        self._cuda.synchronize()

    def get_peak_bytes(self):
        return self._cuda.max_memory_reserved()


class RoundTimer:
    """Call `record_step` after each step. It blocks while another implementation is timed."""

    def __init__(self):
        self.job = SimpleNamespace(**json.loads(sys.argv[1]))
        self._replies = os.fdopen(os.dup(1), "w", buffering=1)
        os.dup2(2, 1)  # all other output goes to the log
        self._device = _Gpu() if self.job.device == "cuda" else _Cpu()
        self._warmup_steps = self.job.warm_up_steps
        self._min_seconds = 0.0
        self._is_last = False
        self._start_round()

    def _start_round(self):
        self._device.synchronize()
        self._token_count = 0
        self._step_count = 0
        self._start = time.perf_counter()

    def limit_warmup(self, step_count):
        self._warmup_steps = min(self._warmup_steps, step_count)

    def record_step(self, token_count, get_details=None):
        """Count a step. After the last round, add `get_details(step_count)` to the reply."""
        self._token_count += token_count
        self._step_count += 1
        self._warmup_steps -= 1
        self._device.end_step()
        if self._warmup_steps > 0 or time.perf_counter() - self._start < self._min_seconds:
            return

        self._device.synchronize()
        reply = {
            "seconds": time.perf_counter() - self._start,
            "tokens": self._token_count,
            "steps": self._step_count,
            "peak": self._device.get_peak_bytes(),
        }
        if get_details and self._is_last:
            reply["details"] = get_details(self._step_count)
        print(json.dumps(reply), file=self._replies)

        line = sys.stdin.readline()
        if not line:
            os._exit(0)
        request = json.loads(line)
        self._min_seconds = request["seconds"]
        self._is_last = request["is_last"]
        self._start_round()
