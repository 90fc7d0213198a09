"""All calls run on one event loop of the package's own, so any thread and any loop may share its objects."""

import asyncio
import contextlib
import functools
import os
import threading
from collections.abc import Callable, Coroutine
from concurrent.futures import Future
from typing import Any, Generic, ParamSpec, TypeVar

P = ParamSpec("P")
T = TypeVar("T")


class PerProcess(Generic[T]):
    """A value that neither a fork nor a pickle carries over: each process makes its own."""

    def __init__(self, make: Callable[[], T]) -> None:
        self._make = make
        # A parent's value stays referenced, since finalizing it would disturb the sockets that the parent still uses.
        self._values: dict[int, T] = {}

    def get(self) -> T:
        pid = os.getpid()
        return self._values[pid] if pid in self._values else self._values.setdefault(pid, self._make())

    def __reduce__(self) -> tuple[Any, ...]:
        return PerProcess, (self._make,)


class _Loop(asyncio.SelectorEventLoop):
    def run_in_executor(self, executor: Any, func: Callable[..., T], *args: Any) -> asyncio.Future[T]:  # type: ignore[override]
        """Python shuts thread pools down before `atexit`, where a host name must still be looked up."""
        with contextlib.suppress(RuntimeError):
            return super().run_in_executor(executor, func, *args)
        done: asyncio.Future[T] = self.create_future()
        done.set_result(func(*args))
        return done


class _Runner:
    def __init__(self) -> None:
        self._lock = threading.Lock()
        self.loop: _Loop | None = None

    def submit(self, work: Coroutine[Any, Any, T]) -> Future[T]:
        with self._lock:
            if not self.loop:
                loop = _Loop()
                threading.Thread(target=loop.run_forever, name="coppice", daemon=True).start()
                self.loop = loop
        return asyncio.run_coroutine_threadsafe(work, self.loop)


_runner = PerProcess(_Runner)
_background = PerProcess(set[asyncio.Task[Any]])


def run(work: Coroutine[Any, Any, T]) -> T:
    """Blocks until `work` is done. Ctrl-C cancels it."""
    future = _runner.get().submit(work)
    try:
        return future.result()
    finally:
        future.cancel()


def on_own_loop(function: Callable[P, Coroutine[Any, Any, T]]) -> Callable[P, Coroutine[Any, Any, T]]:
    @functools.wraps(function)
    async def moved(*args: P.args, **kwargs: P.kwargs) -> T:
        runner, work = _runner.get(), function(*args, **kwargs)
        return await (work if asyncio.get_running_loop() is runner.loop else asyncio.wrap_future(runner.submit(work)))

    return moved


def spawn(work: Coroutine[Any, Any, T]) -> asyncio.Task[T]:
    """A task that runs to its end even if nobody waits for it."""
    task, tasks = asyncio.create_task(work), _background.get()
    tasks.add(task)
    task.add_done_callback(tasks.discard)
    task.add_done_callback(lambda done: done.cancelled() or done.exception())
    return task


async def undo_if_cancelled(work: Coroutine[Any, Any, T], undo: Callable[[T], Coroutine[Any, Any, object]]) -> T:
    """For work that makes something on the server, which a caller who has left could never free."""
    task = spawn(work)

    async def finish_and_undo() -> None:
        await undo(await task)

    try:
        return await asyncio.shield(task)
    except asyncio.CancelledError:
        spawn(finish_and_undo())
        raise
