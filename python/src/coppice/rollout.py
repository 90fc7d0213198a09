"""A rollout runs on the server, whether or not anything here watches it."""

from collections.abc import AsyncIterator
from typing import Any
from urllib.parse import quote

from ._connection import POLL_SECONDS, Connection
from .errors import CoppiceError, warn_once
from .models import Result, RolloutView, TokenSequence
from .options import Inherited, request_of


class AsyncRollout:
    def __init__(self, api: Connection, rollout_id: str) -> None:
        self.rollout_id = rollout_id
        self._api = api
        self._path = f"/rollouts/{quote(rollout_id, safe='')}"

    def __repr__(self) -> str:
        return f"<Rollout {self.rollout_id}>"

    async def _view(self, method: str, path: str = "", body: object = None) -> RolloutView:
        view = RolloutView.model_validate(await self._api.call(method, self._path + path, body))
        warn_once(view.warning)
        return view

    async def describe(self) -> RolloutView:
        """Its state and progress."""
        return await self._view("GET")

    async def _groups_of(self, kind: str, cursor: int, query: str = "") -> AsyncIterator[list[Any]]:
        unread: list[str] = []
        while True:
            page = await self._api.call("GET", f"{self._path}/{kind}?cursor={cursor:d}&wait={POLL_SECONDS}{query}")
            view = await self.describe()
            for error in page.get("errors", []):
                warn_once(error)
                unread.append(error)
            groups: dict[int, list[Any]] = {}
            for item in page[kind]:
                warn_once(item.get("warning"))
                groups.setdefault(item["group"], []).append(item)
            for group in groups.values():
                yield group
            # So that a caller who counts groups knows what to skip.
            for _ in range(page["cursor"] - cursor - len(groups)):
                yield []
            if page["done"]:
                break
            cursor = page["cursor"]
        if view.state == "failed":
            raise CoppiceError(f"Rollout {self.rollout_id} failed: {view.error}")
        if unread:
            raise CoppiceError(
                f"The {kind} of {len(unread)} group(s) or episode(s) are missing: {'; '.join(unread[:5])}"
            )

    async def groups(self, skip: int = 0) -> AsyncIterator[list[Result]]:
        """Each group as it finishes, but for the first `skip`. Any failure is raised after all that can be read."""
        async for group in self._groups_of("results", skip):
            yield [Result.model_validate(each) for each in group]

    async def sequence_groups(self, skip: int = 0, inherited: Inherited = "keep") -> AsyncIterator[list[TokenSequence]]:
        """As `groups`, with each group's sequences. An episode that lacks token ids is such a failure."""
        async for group in self._groups_of("sequences", skip, f"&inherited={quote(inherited)}"):
            yield [TokenSequence.model_validate(each) for each in group]

    async def results(self) -> list[Result]:
        """Waits for the end, and gives every result, by group and member."""
        results = [result async for group in self.groups() for result in group]
        return sorted(results, key=lambda result: (result.group, result.member))

    async def sequences(self, inherited: Inherited = "keep") -> list[TokenSequence]:
        """Waits for the end, and gives every sequence, by group, member and part."""
        sequences = [sequence async for group in self.sequence_groups(0, inherited) for sequence in group]
        return sorted(sequences, key=lambda sequence: (sequence.group, sequence.member, sequence.part))

    async def pause(self) -> RolloutView:
        """Nothing new starts, and running episodes stop before they next ask the policy."""
        return await self._view("POST", "/pause")

    async def resume(self, weights_version: str | int | None = None) -> RolloutView:
        """Turns from now on are recorded with `weights_version`."""
        return await self._view("POST", "/resume", request_of({"weights_version": weights_version}))

    async def cancel(self) -> RolloutView:
        """Ends its episodes. Groups that have finished stay."""
        return await self._view("POST", "/cancel")
