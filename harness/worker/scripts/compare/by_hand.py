"""Finds the steps of a script that has no `torch.optim` optimizer.

A leaf takes a step when its values change after a backward. A gradient that is cleared, dropped or
left at the end without that is "unapplied", and matters only in a script that takes no step at all.
"""

import weakref
from typing import Any, Callable, Dict, List, NamedTuple, Optional, Tuple

import torch

from ...channel import UNAPPLIED
from ...engine import EngineWrapper, accumulates, leaves_of
from ..memory import fingerprint
from .identities import Identities
from .store import dense

Receiver = Callable[[List[Tuple[str, Any]]], None]


class Pending(NamedTuple):
    leaf: Any  # a weak reference
    identity: str
    values: Optional[int]
    gradient: Any
    accumulates: bool


class ByHand(EngineWrapper):
    def __init__(self, identities: Identities, apply: Receiver, align: Receiver) -> None:
        super().__init__()
        self._identities, self._apply, self._align = identities, apply, align
        self._pending: Dict[str, Pending] = {}
        self._reached: Optional[Dict[int, Any]] = None  # during a backward
        self._is_on = True

    def stop(self) -> None:
        self._is_on, self._pending = False, {}

    def run_backward(self, *args: Any, **kwargs: Any) -> Any:
        is_backward, is_outermost = accumulates(args, kwargs), self._reached is None
        # A gradient that is differentiated again is part of the loss.
        if not self._is_on or (not is_backward and (args[3] or not is_outermost)):
            return self._engine.run_backward(*args, **kwargs)
        leaves = leaves_of(args[0]) if is_backward else args[4]
        if self._reached is not None:  # a reentrant checkpoint, whose other leaves are its own
            self._reached.update((id(p), p) for p in leaves if isinstance(p, torch.nn.Parameter))
            return self._engine.run_backward(*args, **kwargs)
        self.settle()
        self._reached = reached = {id(leaf): leaf for leaf in leaves}
        try:
            found = self._engine.run_backward(*args, **kwargs)
        finally:
            self._reached = None
        pairs = [(p, p.grad) for p in reached.values()] if is_backward else zip(leaves, found)
        self._note([(p, g) for p, g in pairs if torch.is_tensor(p) and g is not None], is_backward)
        return found

    def settle(self, is_last: bool = False) -> None:
        settled = []
        for identity, pending in list(self._pending.items()):
            leaf = pending.leaf()
            if leaf is not None and fingerprint(leaf) != pending.values:
                settled.append((identity, pending.gradient))
            elif is_last or leaf is None or not _still_accumulates(leaf, pending):
                settled.append((identity + UNAPPLIED, pending.gradient))
            else:
                continue
            del self._pending[identity]
        if settled:
            self._apply(settled)

    def _note(self, pairs: List[Tuple[Any, Any]], is_backward: bool) -> None:
        identities = self._identities.of([leaf for leaf, _ in pairs])
        for identity, (leaf, gradient) in zip(identities, pairs):
            copy = dense(gradient).clone()
            pending = Pending(weakref.ref(leaf), identity, fingerprint(leaf), copy, is_backward)
            self._pending[identity] = pending
        self._align([(identity, gradient) for identity, (_, gradient) in zip(identities, pairs)])


def _still_accumulates(leaf: Any, pending: Pending) -> bool:
    if not pending.accumulates or leaf.grad is None:
        return False
    return bool(dense(leaf.grad).any() or not pending.gradient.any())
