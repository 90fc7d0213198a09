"""What the package raises, and what it warns of."""

import warnings
from collections.abc import Mapping, Sequence
from typing import Any

_MAX_REMEMBERED_WARNINGS = 1000
_warned: dict[str, None] = {}


class CoppiceError(Exception):
    """The base of every failure of the cluster, or of a call to it."""


class ApiError(CoppiceError):
    """The server's refusal. A `status` of 0 means that nothing answered."""

    def __init__(self, status: int, body: Mapping[str, Any]) -> None:
        super().__init__(status, body)
        self.status = status
        self.body = body
        self.message: str = body.get("message") or f"The server answered {status}"
        self.code: str | None = body.get("error_code")

    def __str__(self) -> str:
        return self.message


class BadRequest(ApiError):
    """The caller's mistake, and not the cluster's: bad input, a wrong key, or an id that names nothing."""


class EpisodeOver(ApiError):
    """The episode takes no more steps: it has reached a limit, or has ended. Grade it."""


class NoReward(CoppiceError):
    """The verifier or the cluster failed, so there is no reward to learn from."""


class Rewound(CoppiceError):
    """The sandbox was lost, and the episode is back at `next_index`, from where it goes on.

    The call that raised this had no effect. `lost_commands` are those of the earlier steps that were undone.
    """

    def __init__(self, message: str, next_index: int, lost_commands: Sequence[str | None]) -> None:
        super().__init__(message, next_index, lost_commands)
        self.message = message
        self.next_index = next_index
        self.lost_commands = list(lost_commands)

    def __str__(self) -> str:
        return self.message


class CoppiceWarning(UserWarning):
    """Something that may make a reward or a trajectory mean less than it seems to."""


def warn_once(message: str | None) -> None:
    if not message or message in _warned:
        return
    if len(_warned) >= _MAX_REMEMBERED_WARNINGS:
        _warned.clear()
    _warned[message] = None
    warnings.warn(message, CoppiceWarning, stacklevel=2)
