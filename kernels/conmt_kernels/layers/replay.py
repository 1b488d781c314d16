"""Replay a function's kernel launches without the Python between them, like a CUDA graph."""

from collections.abc import Callable
from contextlib import nullcontext
from typing import Any

import torch
from torch import Tensor
from torch.utils._python_dispatch import TorchDispatchMode

from conmt_kernels import backends
from conmt_kernels.backends.interface import Launch, record_launches

_aten = torch.ops.aten
_VALUE_FREE_OPS = (_aten.empty, _aten.empty_like, _aten.new_empty, _aten.promote_types)


def _is_view_of(result: Any, base: Tensor) -> bool:
    address = base.untyped_storage().data_ptr()
    views = result if isinstance(result, list) else [result]
    return all(view.untyped_storage().data_ptr() == address for view in views)


class TorchOpDetector(TorchDispatchMode):
    """Detects any torch op that reads or writes values, which a replay would omit."""

    has_torch_op = False
    _has_run = False

    def inspect_once[Result](self, function: Callable[[], Result]) -> Result:
        """Call `function`. Only the first call is inspected, since that is several times slower."""
        with nullcontext() if self._has_run else self:
            result = function()
        self._has_run = True
        return result

    @classmethod
    def _should_skip_dynamo(cls) -> bool:
        return False  # otherwise the first op imports torch's compiler, which takes a second

    def __torch_dispatch__(self, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = op(*args, **(kwargs or {}))
        if not self.has_torch_op and op.overloadpacket not in _VALUE_FREE_OPS:
            # `contiguous`, `reshape` and `to` are declared as views, but may copy. `lift_fresh`
            # wraps values that Python or NumPy has computed.
            is_view = op.is_view and op is not _aten.lift_fresh.default
            self.has_torch_op = not (is_view and _is_view_of(result, args[0]))
        return result


def can_replay(prototype: Tensor) -> bool:
    """Return whether the backend has a native matmul; torch's matmul would not be recorded."""
    backend = backends.get_default_backend(prototype)
    return backend is not None and backend.has_native_matmul(prototype)


def make_replayable[Result](
    function: Callable[[], Result], prototype: Tensor, detector: TorchOpDetector | None = None
) -> Callable[[], Result]:
    """Return a callable that records `function`'s launches once, and replays them afterwards.

    Every call must use the same tensors, whose contents may change, with the dtype and device of
    `prototype`. A replay returns the first call's result object. If the first call runs a torch op
    other than an allocation or a view, nothing is replayed, and every call runs `function`.
    Functions that run the same ops on other tensors may share a `detector`.
    """
    if not can_replay(prototype):
        return function
    launches: list[Launch] = []  # keeps the tensors alive
    replay_launches: Callable[[], None] | None = None
    detector = detector or TorchOpDetector()
    result: Any = None

    def replay() -> Result:
        nonlocal launches, replay_launches, result
        if replay_launches is not None:
            replay_launches()
            return result
        if detector.has_torch_op:
            return function()
        with record_launches() as recorded:
            first_result = detector.inspect_once(function)
        if recorded and not detector.has_torch_op:
            launches, result = recorded, first_result
            replay_launches = launches[0].backend.build_replay(launches)
        return first_result

    return replay
