"""The processes that `torchrun` started for one run. With one process, each call is a no-op."""

import os
import traceback
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, suppress
from datetime import timedelta
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from conmt_fast.runtime.errors import UserError

# One rank may prepare a large corpus while the others wait. A dead rank is noticed at once.
_COLLECTIVE_TIMEOUT = timedelta(days=7)
_REMEDIES = {
    "torch.distributed": "start the ranks by torchrun, on hosts that reach each other",
    "NCCL": "give each rank a GPU of its own, and set NCCL_DEBUG=INFO to see more",
    "gloo": "set GLOO_SOCKET_IFNAME to the network interface that reaches the other hosts",
}
_host_group: Any = None  # a gloo group, for all but the gradients


class _ConnectionLost(Exception):
    pass


def get_rank() -> int:
    return 0 if _host_group is None else dist.get_rank()


def get_world_size() -> int:
    return 1 if _host_group is None else dist.get_world_size()


def is_initialized() -> bool:
    """Under torchrun a single rank is initialized too, so that one GPU can test NCCL."""
    return _host_group is not None


def select_local_items[Value](items: Sequence[Value]) -> Sequence[Value]:
    return items[get_rank() :: get_world_size()]


def _get_first_line(error: BaseException) -> str:
    return str(error).strip().partition("\n")[0]


def _initialize(backend: str, device: str) -> tuple[Any, int]:
    """Return the ranks' store and this rank."""
    global _host_group
    component = "torch.distributed"
    try:
        root_store, rank, world_size = next(dist.rendezvous("env://"))
        store = dist.PrefixStore(os.environ.get("TORCHELASTIC_RESTART_COUNT", ""), root_store)
        component = "NCCL" if backend == "nccl" else "gloo"
        probe = torch.zeros(1, device=device)
        # Without `device_id`, NCCL binds to the GPU of LOCAL_RANK. `device` may lack the index.
        device_id = probe.device if backend == "nccl" else None
        dist.init_process_group(
            backend, store=store, rank=rank, world_size=world_size, device_id=device_id
        )
        # The first collective would otherwise come, and fail, only after data preparation.
        dist.all_reduce(probe)
        probe.item()
        component = "gloo"
        _host_group = dist.new_group(backend="gloo", timeout=_COLLECTIVE_TIMEOUT)
    except (RuntimeError, ValueError) as error:
        cause = " ".join(str(error).split())
        traceback.clear_frames(error.__traceback__)
        if backend == "gloo" and dist.is_initialized():
            dist.destroy_process_group()
        raise UserError(f"{component} failed to start: {cause}; {_REMEDIES[component]}") from None
    return store, rank


@contextmanager
def join_process_group(device: str) -> Iterator[None]:
    """Join the other ranks, if any. When one fails, the others exit with its cause."""
    global _host_group
    if int(os.environ.get("WORLD_SIZE", 1)) == 1 and not dist.is_torchelastic_launched():
        yield
        return
    backend = "nccl" if device.startswith("cuda") else "gloo"
    store, rank = _initialize(backend, device)
    try:
        yield
        all_gather(None)
        dist.destroy_process_group()
    except _ConnectionLost as error:
        cause = "another rank was killed or its host went down; the same command resumes the run"
        if "NCCL" in str(error):
            cause = f"NCCL failed ({error}); the same command resumes the run"
        with suppress(RuntimeError):  # the store may have gone with that rank
            if store.check(["failure"]):
                cause = store.get("failure").decode()
        raise UserError(f"rank {rank} stops, since {cause}") from None
    except BaseException as error:
        cause = f"rank {rank} failed: {str(error) or type(error).__name__}"
        with suppress(RuntimeError):
            store.compare_set("failure", "", cause.partition("\n")[0])
        raise
    finally:
        # A gloo thread that outlives the interpreter can abort the process. Tearing NCCL down
        # after a failure could hang.
        if dist.is_initialized():
            dist.destroy_process_group(None if backend == "gloo" else _host_group)
        _host_group = None


@contextmanager
def _detect_connection_loss() -> Iterator[None]:
    try:
        yield
    except RuntimeError as error:
        if isinstance(error, torch.OutOfMemoryError) or "CUDA" in str(error):
            raise
        traceback.clear_frames(error.__traceback__)  # they would keep the group alive
        raise _ConnectionLost(_get_first_line(error)) from error


def all_reduce_sum_(gradients: Tensor) -> None:
    if _host_group is not None:
        with _detect_connection_loss():
            dist.all_reduce(gradients)


def all_reduce_max(value: int) -> int:
    """It synchronizes the hosts, but no GPU."""
    if _host_group is None:
        return value
    tensor = torch.tensor(value)
    with _detect_connection_loss():
        dist.all_reduce(tensor, dist.ReduceOp.MAX, _host_group)
    return int(tensor)


def all_gather[Value](value: Value) -> list[Value]:
    """Return the value of each rank."""
    values = [value] * get_world_size()
    if _host_group is not None:
        with _detect_connection_loss():
            dist.all_gather_object(values, value, _host_group)
    return values


def run_on_main_rank[Value](function: Callable[[], Value]) -> Value:
    """Run `function` on rank 0 after a barrier, and return its result on every rank."""
    all_gather(None)
    result: Any = function() if get_rank() == 0 else None
    return all_gather(result)[0]
