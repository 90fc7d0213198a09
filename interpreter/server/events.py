"""The lines of a run's answer, and how a Jupyter message becomes them."""

import time
from collections.abc import Iterator, Mapping
from typing import Any

from . import limits

Event = dict[str, Any]

_FIELDS = {
    "text/plain": "text",
    "text/html": "html",
    "text/markdown": "markdown",
    "text/latex": "latex",
    "image/svg+xml": "svg",
    "image/png": "png",
    "image/jpeg": "jpeg",
    "application/pdf": "pdf",
    "application/json": "json",
    "application/javascript": "javascript",
    # From kernels/python.py.
    "application/vnd.coppice.data+json": "data",
    "application/vnd.coppice.chart+json": "chart",
}


def output(name: str, text: str) -> Event:
    """`name` is stdout or stderr. The SDKs document the time as nanoseconds."""
    return {"type": name, "text": text, "timestamp": time.time_ns()}


def error(name: str, value: str, traceback: str = "") -> Event:
    return {"type": "error", "name": name, "value": value, "traceback": traceback}


def error_of(content: Mapping[str, Any]) -> Event:
    # Bash's errors have no name, and their value is the exit status.
    name = content.get("ename") or "ExitStatus"
    return error(name, content.get("evalue", ""), "\n".join(content.get("traceback", [])))


def _result(bundle: Mapping[str, Any], is_main: bool) -> Event:
    result = {_FIELDS[kind]: value for kind, value in bundle.items() if kind in _FIELDS}
    text = result.get("text")
    if isinstance(text, str) and len(text) > 1 and text[0] == text[-1] and text[0] in "'\"":
        result["text"] = text[1:-1]
    if extra := {kind: value for kind, value in bundle.items() if kind not in _FIELDS}:
        result["extra"] = extra
    return {"type": "result", "is_main_result": is_main, **result}


def events_of(kind: str, content: Mapping[str, Any]) -> Iterator[Event]:
    if kind == "stream":
        text = content["text"]
        for start in range(0, len(text), limits.OUTPUT_CHARACTERS):
            yield output(content["name"], text[start : start + limits.OUTPUT_CHARACTERS])
    elif kind in ("execute_result", "display_data") and content["data"]:
        yield _result(content["data"], is_main=kind == "execute_result")
    elif kind == "error":
        yield error_of(content)
