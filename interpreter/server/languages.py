"""What differs between kernels. The code here is run silently, and leaves no name behind."""

import json
import sys
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field, replace
from pathlib import Path

from deno import find_deno_bin

from .errors import Refusal

# None unsets a variable.
Changes = Mapping[str, str | None]

KERNELS = Path(__file__).parent.parent / "kernels"


@dataclass(frozen=True)
class Language:
    name: str
    command: list[str]
    code_to_set: Callable[[Changes], str]
    variables: Mapping[str, str] = field(default_factory=dict)
    # Run in every new kernel.
    prelude: str = ""
    # Run in the kernel that the template holds, so that no sandbox waits for it.
    warm_up: str = ""
    # Run before that kernel's first use, or every sandbox would draw the same random numbers.
    reseed: str = ""
    # For a kernel that says it is idle while output is still on its way: prints a text behind that output.
    code_to_mark: Callable[[str], str] | None = None
    # For a kernel that gives no reason when it cannot parse code: fails with the reason.
    code_to_explain: Callable[[str], str] | None = None
    interrupt_mode: str = "signal"
    # Whether a run that ignores an interrupt costs the kernel. Python's may only be in a long call of native code.
    is_killed_if_deaf: bool = True


def _script(name: str) -> list[str]:
    return [sys.executable, "-P", str(KERNELS / name), "-f", "{connection_file}"]


def _apart(code: str) -> str:
    return f"__import__('builtins').exec({code!r}, {{}})"


def _set_in_python(changes: Changes) -> str:
    return _apart(f"""
import os
for name, value in {dict(changes)!r}.items():
    if value is None:
        os.environ.pop(name, None)
    else:
        os.environ[name] = value
""")


def _set_in_deno(changes: Changes) -> str:
    return "".join(
        f"Deno.env.delete({json.dumps(name)});"
        if value is None
        else f"Deno.env.set({json.dumps(name)}, {json.dumps(value)});"
        for name, value in changes.items()
    )


def _call_in_deno(function: str, argument: str) -> str:
    return f"await globalThis[Symbol.for('coppice')].{function}({json.dumps(argument)})"


PYTHON = Language(
    name="python",
    command=_script("python.py"),
    code_to_set=_set_in_python,
    warm_up=_apart("""
import e2b_charts, matplotlib.pyplot, pandas, IPython
figure, axes = matplotlib.pyplot.subplots()
axes.plot([0, 1])
for shown in figure, pandas.DataFrame({"a": [1]}):
    IPython.get_ipython().display_formatter.format(shown)
matplotlib.pyplot.close(figure)
"""),
    reseed=_apart("""
import sys
for name in sys.modules.keys() & {"random", "numpy.random"}:
    sys.modules[name].seed()
"""),
    is_killed_if_deaf=False,
)

JAVASCRIPT = Language(
    name="javascript",
    command=[find_deno_bin(), "jupyter", "--kernel", "--conn", "{connection_file}"],
    code_to_set=_set_in_deno,
    variables={"NO_COLOR": "1", "DENO_NO_UPDATE_CHECK": "1"},
    prelude=(KERNELS / "deno.js").read_text(),
    code_to_mark=lambda mark: _call_in_deno("print", mark),
    code_to_explain=lambda code: _call_in_deno("throwSyntaxError", code),
    # SIGINT ends Deno.
    interrupt_mode="message",
)

TYPESCRIPT = replace(JAVASCRIPT, name="typescript")

BASH = Language(
    name="bash",
    command=_script("bash.py"),
    code_to_set=lambda changes: f"#variables {json.dumps(changes)}",
    variables={"TERM": "dumb"},
    reseed="RANDOM=$SRANDOM",
)

_BY_NAME = {"js": JAVASCRIPT, "ts": TYPESCRIPT} | {each.name: each for each in (PYTHON, JAVASCRIPT, TYPESCRIPT, BASH)}


def language_named(name: str | None) -> Language:
    language = _BY_NAME.get((name or "python").strip().lower())
    if language is None:
        raise Refusal(400, f"There is no kernel for {name!r:.50}; use python, javascript, typescript or bash")
    return language
