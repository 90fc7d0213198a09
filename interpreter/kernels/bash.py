"""bash_kernel, made to run a cell as a script.

By itself it types each line at a prompt, where a tab completes, `!` recalls history, and an open quote fails silently.
"""

import json
import os
import re
import shlex
from pathlib import Path
from typing import Any

from bash_kernel.kernel import BashKernel
from ipykernel.kernelapp import IPKernelApp

# Starts a silent cell from server/languages.py, whose rest is JSON.
SETS_VARIABLES = "#variables "


def set_variables(changes: dict[str, str | None]) -> str:
    """Sets them in this process, for the shell that follows an `exit`. Returns a script for the present one."""
    lines = []
    for name, value in changes.items():
        if value is None:
            os.environ.pop(name, None)
        else:
            os.environ[name] = value
        if re.fullmatch(r"[A-Za-z_]\w*", name, re.ASCII):
            lines.append(f"unset -v {name}" if value is None else f"export {name}={shlex.quote(value)}")
    # Some names, such as UID, are read-only.
    return "\n".join([*(f"{line} || :" for line in lines), ":"])


class ScriptKernel(BashKernel):
    def __init__(self, **options: Any) -> None:
        super().__init__(**options)  # type: ignore[no-untyped-call]
        # In memory, so that a cell runs on a full disk too.
        self._cell = Path(f"/proc/{os.getpid()}/fd/{os.memfd_create('cell')}")

    def _start_bash(self) -> None:
        ended = getattr(self, "bashwrapper", None)
        super()._start_bash()  # type: ignore[no-untyped-call]
        # It would sleep before each line that it sends.
        self.bashwrapper.child.delaybeforesend = 0
        if ended:
            # The cell's status is read from the new shell.
            ended.child.close()
            status = ended.child.exitstatus
            self.bashwrapper.run_command(f"(exit {128 + ended.child.signalstatus if status is None else status})")

    def do_execute(  # type: ignore[override]
        self,
        code: str,
        silent: bool,
        store_history: bool = True,
        user_expressions: object = None,
        allow_stdin: bool = False,
    ) -> Any:
        if silent and code.startswith(SETS_VARIABLES):
            code = set_variables(json.loads(code.removeprefix(SETS_VARIABLES)))
        self._cell.write_text(code, encoding="utf-8")
        return super().do_execute(f"builtin source {self._cell} < /dev/null", silent)  # type: ignore[no-untyped-call]


if __name__ == "__main__":
    IPKernelApp.launch_instance(kernel_class=ScriptKernel)
