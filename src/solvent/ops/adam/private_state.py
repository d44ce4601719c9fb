"""An optimizer that knows whether any other code can have changed its state."""

from __future__ import annotations

from collections import defaultdict
from typing import Any

import torch
from torch import Tensor


class PrivateState(torch.optim.Optimizer):
    """Records whether `state` has been handed out. Subclasses read `own_state`, which does not count.

    Users offload, replace and reset moments through `state`. Looking at every tensor for such a change doubles a
    step's host time, and is needed only once that attribute has been used.
    """

    is_state_shared = False

    def __init__(self, *arguments: Any, **keywords: Any) -> None:
        super().__init__(*arguments, **keywords)
        self._unshare()

    def forget_state(self) -> None:
        """Drops whatever the subclass has derived from the state, and every reference into it."""

    @property
    def own_state(self) -> defaultdict[Tensor, Any]:
        return vars(self)["state"]  # type: ignore[no-any-return]  # where PyTorch's `__setstate__` puts it

    @property
    def state(self) -> defaultdict[Tensor, Any]:
        if not self.is_state_shared:
            self._set_state(self.own_state, is_shared=True)
        return self.own_state

    @state.setter
    def state(self, state: defaultdict[Tensor, Any]) -> None:
        self._set_state(state, is_shared=True)

    def __setstate__(self, attributes: dict[str, Any]) -> None:
        super().__setstate__(attributes)
        self._set_state(self.own_state, is_shared=True)

    def state_dict(self) -> dict[str, Any]:
        was_shared, saved = self.is_state_shared, super().state_dict()
        if not was_shared:
            self._unshare()
        return saved

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        super().load_state_dict(state_dict)
        self._unshare()

    def _unshare(self) -> None:
        """Takes new dictionaries and tensor objects, over the same memory, and leaves the old to whoever has them."""
        state = {key: _aliased(own) if isinstance(own, dict) else own for key, own in self.own_state.items()}
        self._set_state(defaultdict(dict, state), is_shared=False)

    def _set_state(self, state: defaultdict[Tensor, Any], is_shared: bool) -> None:
        vars(self).update(state=state, is_state_shared=is_shared)
        self.forget_state()


def _aliased(own: dict[str, Any]) -> dict[str, Any]:
    return {name: x.detach() if isinstance(x, Tensor) and not x.requires_grad else x for name, x in own.items()}
