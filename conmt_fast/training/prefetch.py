"""Builds batches in `DataLoader` workers, so that a GPU does not wait for text processing.

The workers are spawned: the trainer has threads, so a forked copy of it could deadlock, and it
would inherit the CUDA context and the run's lock. Batches are passed in memory-mapped files, one
per update. Only a buffer's index goes through the loader's pipe, where a killed worker could
otherwise leave a partial message and block the trainer.
"""

import io
import mmap
import multiprocessing
import os
import pickle
import signal
import sys
import threading
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack
from itertools import count, cycle, repeat
from multiprocessing.context import SpawnContext, SpawnProcess
from multiprocessing.reduction import DupFd
from tempfile import TemporaryFile
from types import ModuleType
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.utils.data import DataLoader, Dataset

from conmt_fast.data.tokens import round_up
from conmt_fast.training.batch import Batch

BuildBatches = Callable[[int], list[Batch]]  # maps a step to its micro-batches

_ALIGNMENT = 16  # bytes
_PREFETCH_FACTOR = 4  # updates for each worker
_STOP_SIGNALS = (signal.SIGINT, signal.SIGTERM)


def _map_array(path: str, dtype: np.dtype, offset: int, shape: tuple[int, ...]) -> np.ndarray:
    return np.asarray(np.memmap(path, dtype, "r", offset, shape))


class _Pickler(pickle.Pickler):
    """Replaces each tensor with its index in `tensors`, and a mapped array with its file."""

    def __init__(self, stream: io.BytesIO, arrays: list[Any]) -> None:
        super().__init__(stream, protocol=5, buffer_callback=arrays.append)
        self.tensors: dict[Tensor, int] = {}

    def persistent_id(self, value: Any) -> int | None:
        is_tensor = isinstance(value, Tensor)
        return self.tensors.setdefault(value, len(self.tensors)) if is_tensor else None

    def reducer_override(self, value: Any) -> Any:
        if isinstance(value, np.ndarray) and value.size and value.flags.c_contiguous:
            owner = value
            while isinstance(owner.base, np.ndarray):
                owner = owner.base
            if isinstance(owner, np.memmap):
                offset = owner.offset + value.ctypes.data - owner.ctypes.data
                return _map_array, (owner.filename, value.dtype, offset, value.shape)
        return NotImplemented


class _Unpickler(pickle.Unpickler):
    def __init__(self, stream: bytes, arrays: list[memoryview], tensors: Sequence[Tensor]) -> None:
        super().__init__(io.BytesIO(stream), buffers=arrays)
        self._tensors = tensors

    def persistent_load(self, index: int) -> Tensor:
        return self._tensors[index]


class _SharedBuffer:
    """An unnamed temporary file that holds one pickled value. Workers inherit its descriptor."""

    def __init__(self, descriptor: int) -> None:
        self._descriptor = descriptor

    def __getstate__(self) -> Any:
        return DupFd(self._descriptor)

    def __setstate__(self, state: Any) -> None:
        self._descriptor = state.detach()

    def write(self, value: object) -> None:
        """Write the header's offset, the data of `value`'s arrays, and the header.

        The tensors of `value` must be int32 vectors, as those of a batch. They form the last array.
        """
        stream = io.BytesIO()
        arrays: list[Any] = []
        pickler = _Pickler(stream, arrays)
        pickler.dump(value)
        lengths = list(map(len, pickler.tensors))
        arrays.append(np.concatenate([*map(Tensor.numpy, pickler.tensors), np.zeros(0, np.int32)]))
        with open(self._descriptor, "wb", closefd=False) as file:
            spans = []
            end = _ALIGNMENT
            for array in arrays:
                start = file.seek(round_up(end, _ALIGNMENT))
                end = start + file.write(pickle.PickleBuffer(array).raw())
                spans.append((start, end))
            pickle.dump((stream.getvalue(), spans, lengths), file)
            file.seek(0)
            file.write(end.to_bytes(_ALIGNMENT))

    def read(self, *, copy: bool) -> Any:
        """Without `copy`, the value's arrays share the buffer's memory until they are written."""
        if copy:
            data = memoryview(bytearray(os.fstat(self._descriptor).st_size))
            os.preadv(self._descriptor, [data], 0)
        else:
            data = memoryview(mmap.mmap(self._descriptor, 0, access=mmap.ACCESS_COPY))
        stream, spans, lengths = pickle.loads(data[int.from_bytes(data[:_ALIGNMENT]) :])
        *arrays, tensor_data = (data[start:end] for start, end in spans)
        tensors = torch.from_numpy(np.frombuffer(tensor_data, np.int32)).split_with_sizes(lengths)
        return _Unpickler(stream, arrays, tensors).load()


class _WorkerProcess(SpawnProcess):
    def start(self) -> None:
        """Start with `_STOP_SIGNALS` blocked, and without rerunning the user's main module."""
        main_module = sys.modules["__main__"]
        previous_mask = signal.pthread_sigmask(signal.SIG_BLOCK, _STOP_SIGNALS)
        sys.modules["__main__"] = ModuleType("__main__")
        try:
            super().start()
        finally:
            sys.modules["__main__"] = main_module
            signal.pthread_sigmask(signal.SIG_SETMASK, previous_mask)

    def join(self, timeout: float | None = None) -> None:
        """Kill the worker first: it has no state to save, and may still be importing modules."""
        self.kill()
        super().join(timeout)


class _WorkerContext(SpawnContext):
    def __init__(self) -> None:
        self.processes: list[_WorkerProcess] = []

    def Process(self, **arguments: Any) -> _WorkerProcess:  # type: ignore[override]
        self.processes.append(_WorkerProcess(**arguments))
        return self.processes[-1]


def _exit_with_parent() -> None:
    if parent := multiprocessing.parent_process():
        parent.join()
        os._exit(0)


class _BatchDataset(Dataset[int | None]):
    def __init__(self, builder: _SharedBuffer, buffers: list[_SharedBuffer], started: Any) -> None:
        self._builder = builder
        self._buffers = buffers
        self._started = started  # a semaphore that each worker releases once

    def initialize_worker(self, worker_index: int) -> None:
        threading.Thread(target=_exit_with_parent, daemon=True).start()
        for signum in (signal.SIGSEGV, signal.SIGBUS, signal.SIGFPE):
            signal.signal(signum, signal.SIG_DFL)  # the trainer reports a crash instead of torch
        os.environ["TOKENIZERS_PARALLELISM"] = "false"  # each worker has one core
        try:
            self._build_batches: BuildBatches = self._builder.read(copy=False)
        finally:  # after an exception, the trainer receives it from the loader
            self._started.release()

    def __getitem__(self, task: tuple[int, int] | None) -> int | None:
        if task is None:
            return None
        step, buffer_index = task
        self._buffers[buffer_index].write(self._build_batches(step))
        return buffer_index


class BatchPrefetcher:
    """A batch depends only on its step, so results do not depend on which process builds it.

    The calling process builds the batches until all workers have started, and after a failure.
    """

    def __init__(self, build_batches: BuildBatches, worker_count: int) -> None:
        self.failure: str | None = None  # the reason why the workers stopped
        self._build_batches = build_batches
        self._starting_count = worker_count
        self._next_step: int | None = None  # of the loader, once it is in use
        self._task_count = _PREFETCH_FACTOR * worker_count
        self._context = _WorkerContext()
        self._started = self._context.Semaphore(0)
        with ExitStack() as stack:
            # The loader issues a new task before it returns a result, hence one more buffer.
            files = [stack.enter_context(TemporaryFile()) for _ in range(self._task_count + 2)]
            builder, *self._buffers = (_SharedBuffer(file.fileno()) for file in files)
            builder.write(build_batches)
            dataset = _BatchDataset(builder, self._buffers, self._started)
            loader = DataLoader(
                dataset,
                batch_size=None,
                sampler=self._generate_tasks(),
                num_workers=worker_count,
                prefetch_factor=_PREFETCH_FACTOR,
                worker_init_fn=dataset.initialize_worker,
                multiprocessing_context=self._context,
                generator=torch.Generator(),  # it would otherwise draw from the global one
            )
            self._results = iter(loader)
            # torch's handler would raise a worker's death in the middle of an update or a save.
            if threading.current_thread() is threading.main_thread():
                handler = signal.signal(signal.SIGCHLD, signal.SIG_DFL)
                stack.callback(signal.signal, signal.SIGCHLD, handler)
            stack.callback(self._results._shutdown_workers)  # type: ignore[attr-defined]
            self.close = stack.pop_all().close

    def _generate_tasks(self) -> Iterator[tuple[int, int] | None]:
        """The loader issues its first tasks at once, before the first step is known."""
        yield from repeat(None, self._task_count)
        assert self._next_step is not None
        yield from zip(count(self._next_step), cycle(range(len(self._buffers))))

    def _poll_workers(self) -> bool:
        """Return whether all workers have started and none has failed."""
        for process in self._context.processes:
            if (code := process.exitcode) is not None:
                cause = signal.strsignal(-code) if code < 0 else f"exit code {code}"
                self.failure = f"batch worker {process.pid} died ({cause})"
        while self._starting_count and self._started.acquire(block=False):
            self._starting_count -= 1
        return not self._starting_count and self.failure is None

    def get_batches(self, step: int) -> list[Batch]:
        """Consecutive steps are prefetched. Any other step is built by the calling process."""
        if self._poll_workers() and self._next_step in (None, step):
            self._next_step = step
            try:
                buffer_index = next(index for index in self._results if index is not None)
            except Exception as error:
                cause = str(error).strip().rpartition("\n")[2]
                self.failure = f"a batch worker failed ({cause})"
                self._poll_workers()
            else:
                self._next_step += 1
                return self._buffers[buffer_index].read(copy=True)
        return self._build_batches(step)
