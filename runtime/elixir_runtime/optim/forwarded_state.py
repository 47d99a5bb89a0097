"""The `state` of the wrapped optimizer, which has no property that could make the dicts on demand."""

from collections import defaultdict
from collections.abc import Callable, Iterator, MutableMapping
from typing import Any, Generic, Protocol, TypeVar

import torch


class _HasEntries(Protocol):
    def get(self) -> MutableMapping[torch.Tensor, Any]: ...


_View = TypeVar("_View", bound=_HasEntries)


class ForwardedState(MutableMapping[torch.Tensor, Any], Generic[_View]):
    def __init__(self, view: _View) -> None:
        self.view = view
        self._target: Callable[[], MutableMapping[torch.Tensor, Any]] = view.get

    def pin(self) -> None:
        """Once other state has been assigned in its place, this goes on showing the old."""
        entries = self._target()
        self._target = lambda: entries

    def __getitem__(self, parameter: torch.Tensor) -> Any:
        return self._target()[parameter]

    def __setitem__(self, parameter: torch.Tensor, entry: Any) -> None:
        self._target()[parameter] = entry

    def __delitem__(self, parameter: torch.Tensor) -> None:
        del self._target()[parameter]

    def __iter__(self) -> Iterator[torch.Tensor]:
        return iter(self._target())

    def __len__(self) -> int:
        return len(self._target())

    def __contains__(self, parameter: object) -> bool:
        return parameter in self._target()

    def get(self, parameter: torch.Tensor, default: Any = None) -> Any:  # type: ignore[override]
        """The inherited one, like `pop` and `setdefault`, would have the defaultdict add an entry."""
        return self._target().get(parameter, default)

    def pop(self, parameter: torch.Tensor, *default: Any) -> Any:  # type: ignore[override]
        return self._target().pop(parameter, *default)

    def setdefault(self, parameter: torch.Tensor, default: Any = None) -> Any:  # type: ignore[override]
        return self._target().setdefault(parameter, default)

    def clear(self) -> None:
        self._target().clear()

    def __repr__(self) -> str:
        return repr(self._target())

    def __reduce__(self) -> Any:
        return defaultdict, (dict, dict(self._target()))
