"""The controller side of run.py's round protocol: one implementation's process."""

import json
import os
import select
import signal
import subprocess
import sys
import tempfile
import time
from contextlib import suppress
from pathlib import Path

# conmt sets these thresholds itself. Setting them here avoids page faults in the baselines too.
MALLOC_THRESHOLDS = {"MALLOC_MMAP_THRESHOLD_": str(2**30), "MALLOC_TRIM_THRESHOLD_": str(2**30)}


class Worker:
    """After a failure it runs no more rounds, and `failure` holds the cause."""

    def __init__(self, implementation, job, baseline_python, stack):
        self.name = implementation.name
        self.rounds = []
        self.failure = None
        self._is_warm = False
        self._start_time = time.monotonic()
        scratch = stack.enter_context(tempfile.TemporaryDirectory(ignore_cleanup_errors=True))
        self._log = stack.enter_context(tempfile.TemporaryFile("w+"))  # noqa: SIM115

        environment = os.environ | MALLOC_THRESHOLDS
        if not implementation.in_baseline_environment and "PyTorch" not in self.name:
            environment["GOMP_SPINCOUNT"] = "3000"  # as the commands set it
        environment |= implementation.settings.get("environment", {})
        script = Path(__file__).with_name(implementation.script)
        if checkout := implementation.settings.get("checkout"):
            # Workers use internal names, so each checkout runs its own version of the script.
            script = Path(checkout, "benchmarks/workers", implementation.script)
            inherited = os.environ.get("PYTHONPATH", "")
            environment["PYTHONPATH"] = f"{checkout}:{checkout}/kernels:{inherited}"
        python = baseline_python if implementation.in_baseline_environment else sys.executable
        settings = json.dumps(job | implementation.settings | {"scratch": scratch})
        try:
            self._process = subprocess.Popen(
                [python, script, settings],
                env=environment,
                stdin=subprocess.PIPE,
                stdout=subprocess.PIPE,
                stderr=self._log,
                bufsize=0,
                process_group=0,
            )
        except OSError as error:
            self._fail(f"{error}; run `make peers`")
            return
        stack.enter_context(self._process)
        stack.callback(self._stop)

    def _stop(self):
        """Kill the process group, including compilers and data loaders that would use CPU time."""
        if self._process.returncode is None:
            os.killpg(self._process.pid, signal.SIGKILL)
            self._process.wait()

    def _fail(self, cause):
        self.failure = cause
        self._log.seek(0)
        print(f"{self.name} failed: {cause}\n{self._log.read()[-3000:]}", file=sys.stderr)

    def _read_reply(self, deadline):
        replies = self._process.stdout
        ready, _, _ = select.select([replies], [], [], max(deadline - time.monotonic(), 0))
        line = replies.readline() if ready else None
        if line:
            return json.loads(line)
        self._stop()
        self._fail("the process exited early" if ready else "timeout")
        return None

    def wait_for_warmup(self, timeout):
        if not self._is_warm and not self.failure and self._read_reply(self._start_time + timeout):
            self._is_warm = True
            print(f"{self.name} is warm", file=sys.stderr)

    def run_round(self, seconds, is_last, timeout):
        if self.failure:
            return
        request = json.dumps({"seconds": seconds, "is_last": is_last})
        with suppress(BrokenPipeError):  # `_read_reply` reports the failure
            self._process.stdin.write(f"{request}\n".encode())
        if reply := self._read_reply(time.monotonic() + seconds + timeout):
            self.rounds.append(reply)
            speed = reply["tokens"] / reply["seconds"]
            print(f"{self.name}: {speed:,.0f} tokens/s", file=sys.stderr)
