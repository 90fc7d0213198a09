"""The test's cluster as seen from outside the adapters, and a task whose reward a script can choose."""

import os
import time

import httpx

TASK = {
    "id": "greet",
    "instruction": "Write hello to f.",
    # Members that read the same token came from one set-up.
    "setup": "cat /proc/sys/kernel/random/uuid > /tmp/token",
    # With no f, as in the untouched set-up, the verifier itself is broken and there is no reward.
    "verify": "test -e /tmp/f || echo nonsense > /logs/verifier/reward.txt; grep -qx hello /tmp/f",
}
READ_TOKEN = "cat /tmp/token"
TOKEN = r"[0-9a-f]{8}(?:-[0-9a-f]{4}){3}-[0-9a-f]{12}"
RIGHT = "echo hello > /tmp/f"
WRONG = "echo goodbye > /tmp/f"


def get(path):
    url, key = os.environ["E2B_API_URL"], os.environ["E2B_API_KEY"]
    return httpx.get(url + path, headers={"x-api-key": key}, timeout=120).raise_for_status().json()


def kill_every_vm():
    assert int(httpx.post(os.environ["TEST_VM_KILLER"], timeout=120).text) > 0


def until(what, check):
    deadline = time.monotonic() + 180
    while not check():
        assert time.monotonic() < deadline, f"Gave up waiting until {what}"
        time.sleep(0.3)


def await_sandboxes(count):
    """Paused ones count too. This runs before the package's own closing at exit could hide a leak."""
    until(f"there are {count} sandboxes", lambda: len(get("/v2/sandboxes")) == count)
