"""IPython's kernel, which also shows data frames, charts, lists and dicts as JSON, and images when they are saved."""

import datetime
import functools
import itertools
import math
import os
import sys
import warnings
from collections.abc import Callable
from typing import Any

from ipykernel.kernelapp import IPKernelApp
from IPython.core.formatters import BaseFormatter
from IPython.core.interactiveshell import InteractiveShell
from IPython.display import display
from PIL import Image
from traitlets.config import Config

# A larger object is shown only in its other forms, which are cut short.
MAX_VALUES = 1_000_000


def is_a(value: object, module: str, name: str) -> bool:
    """Imports nothing, so that a context that has no use for pandas starts quickly."""
    return isinstance(value, getattr(sys.modules.get(module), name, ()))


def as_json(whole: object) -> object:
    counter = itertools.count()

    def convert(value: Any) -> object:
        if next(counter) > MAX_VALUES:
            raise OverflowError
        if value is None or isinstance(value, str | int):
            return value
        if isinstance(value, float):
            return value if math.isfinite(value) else None
        if isinstance(value, dict):
            return {str(key): convert(item) for key, item in value.items()}
        if isinstance(value, list | tuple):
            return [convert(item) for item in value]
        if isinstance(value, datetime.date | datetime.time):
            return value.isoformat()
        if any(is_a(value, "numpy", name) for name in ("number", "bool_", "ndarray")):
            return convert(value.tolist())
        return str(value)

    return convert(whole)


def columns_of(frame: Any) -> object:
    if not is_a(frame, "pandas", "DataFrame") or frame.size > MAX_VALUES:
        return None
    return {name: column.astype(object).where(column.notna(), None).tolist() for name, column in frame.items()}


def chart_of(figure: Any) -> object:
    if not is_a(figure, "matplotlib.figure", "Figure"):
        return None
    from e2b_charts.main import chart_figure_to_dict

    return chart_figure_to_dict(figure) or None


def collection_of(value: object) -> object:
    return value if isinstance(value, list | dict) else None


class Extractor(BaseFormatter):
    """One more form of whatever is shown. `otherwise` is the formatter that had this MIME type."""

    def __init__(self, extract: Callable[[Any], object], otherwise: BaseFormatter | None) -> None:
        super().__init__()
        self._extract = extract
        self._otherwise = otherwise

    def __call__(self, shown: object) -> object:
        if self._otherwise and (own := self._otherwise(shown)) is not None:
            return own
        try:
            return as_json(self._extract(shown))
        except Exception:
            # The object is too large, circular, or a chart of an unforeseen kind. Its picture or its text still goes.
            return None


def add_formats(shell: InteractiveShell) -> None:
    assert shell.display_formatter
    formatters = shell.display_formatter.formatters
    for kind, extract in (
        ("application/vnd.coppice.data+json", columns_of),
        ("application/vnd.coppice.chart+json", chart_of),
        ("application/json", collection_of),
    ):
        formatters[kind] = Extractor(extract, formatters.get(kind))


def show_saved_images(shell: InteractiveShell) -> None:
    save = Image.Image.save

    @functools.wraps(save)
    def save_and_show(image: Image.Image, fp: Any, *args: Any, **options: Any) -> None:
        save(image, fp, *args, **options)
        # Not what a library saves: with matplotlib's `savefig`, a chart would come twice.
        if isinstance(fp, str | os.PathLike) and sys._getframe(1).f_globals is shell.user_global_ns:
            display(image)

    Image.Image.save = save_and_show  # type: ignore[method-assign, assignment]


def main() -> None:
    # The history would be one SQLite file for all contexts.
    config = Config({"InteractiveShell": {"colors": "nocolor"}, "HistoryManager": {"enabled": False}})
    app = IPKernelApp.instance(config=config)
    app.initialize()
    assert app.shell
    add_formats(app.shell)
    show_saved_images(app.shell)
    # IPython's own let the code go on, and end the kernel during some later run.
    app.shell.push({"exit": sys.exit, "quit": sys.exit}, interactive=False)
    warnings.filterwarnings("ignore", message="To exit: use")
    app.start()


if __name__ == "__main__":
    main()
