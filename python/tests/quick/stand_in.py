"""A server with the episodes' protocol and no VMs, whose losses and broken connections come on cue."""

import contextlib
import json
import threading
import uuid
from dataclasses import dataclass, field
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

NOW = "2030-01-01T00:00:00.000Z"


class Refusal(Exception):
    def __init__(self, status, message, **more):
        self.status, self.body = status, {"message": message, **more}


class HangUp(Exception):
    pass


@dataclass
class Guest:
    """The command `random` gives something new each time, and any other the number of steps before it."""

    request: dict
    parent: dict | None = None
    steps: list = field(default_factory=list)
    generation: int = 0
    is_open: bool = True
    outcome: str = "completed"
    id: str = field(default_factory=lambda: uuid.uuid4().hex)

    @property
    def commands(self):
        return [result["command"] for _, result in self.steps]

    def lose(self, keep):
        del self.steps[keep:]
        self.generation += 1

    def view(self):
        return {
            **dict.fromkeys(["rolloutId", "grade", "reason"]),
            **dict.fromkeys(["episodeId", "rootId", "task", "taskId"], self.id),
            "state": "running" if self.is_open else "closed",
            "sandboxId": f"{self.id}-{self.generation}",
            "parent": self.parent,
            "policy": self.request.get("policy", {}).get("type"),
            "generation": self.generation,
            "nextIndex": len(self.steps),
            "checkpoints": [],
            "timings": dict.fromkeys(["setupMs", "agentMs", "gradeMs", "totalMs"], 0),
            "createdAt": NOW,
            "endedAt": None if self.is_open else NOW,
            "fieldOfANewerServer": 1,
        }

    def wrong_position(self):
        position = {"generation": self.generation, "nextIndex": len(self.steps)}
        return Refusal(409, "The sandbox was lost", error_code="wrong_position", **position)

    def require_at(self, generation):
        if not self.is_open:
            raise Refusal(409, "It has ended")
        if generation != self.generation:
            raise self.wrong_position()

    def step(self, body):
        index, command = body["index"], body.get("command")
        if index == len(self.steps):
            if index >= self.request.get("maxSteps", 10_000):
                raise Refusal(409, "The episode takes no more steps")
            output = uuid.uuid4().hex if command == "random" else str(index)
            seen = {"output": output, "exitCode": 0, "timedOut": False, "omittedBytes": 0, "durationMs": 1}
            self.steps.append((body, {"index": index, "command": command, **seen}))
        if index >= len(self.steps) or self.commands[index] != command:
            raise self.wrong_position()
        return self.steps[index][1]

    def grade(self, step):
        step = len(self.steps) if step is None else step
        return {"step": step, "outcome": self.outcome, "reward": 1, "rewards": {"reward": 1}, "error": None}


class Handler(BaseHTTPRequestHandler):
    def answer(self):
        server, path = self.server, self.path.removeprefix("/coppice/v1")
        try:
            body = self.read_body()
            server.requests.append((self.command, path, body))
            server.before(path)
            with server.lock:
                status, answer = 200, server.answer(self.command, path, body, self.headers["idempotency-key"])
            server.after(path)
        except Refusal as refusal:
            status, answer = refusal.status, refusal.body
        except HangUp:
            return
        # A caller who has cancelled is no longer there.
        with contextlib.suppress(ConnectionError):
            self.send_response(status)
            self.end_headers()
            self.wfile.write(json.dumps(answer).encode())

    def read_body(self):
        if not self.headers["transfer-encoding"]:
            return json.loads(self.rfile.read(int(self.headers["content-length"] or 0)) or "null")
        chunks = []
        while size := int(self.rfile.readline(), 16):
            chunks.append(self.rfile.read(size + 2)[:-2])
        self.rfile.readline()
        return b"".join(chunks)

    do_GET = do_POST = do_DELETE = answer

    def log_message(self, *_):
        pass


class StandIn(ThreadingHTTPServer):
    request_queue_size = 1024

    def __init__(self):
        super().__init__(("127.0.0.1", 0), Handler)
        self.url = f"http://localhost:{self.server_port}"
        self.lock = threading.Lock()
        self.guests, self.canned, self.by_key, self.requests = {}, {}, {}, []
        self.before = self.after = lambda path: None

    def open_guests(self):
        return [guest for guest in list(self.guests.values()) if guest.is_open]

    def set_ups(self):
        return [guest for guest in list(self.guests.values()) if not guest.parent]

    def add(self, guest):
        self.guests[guest.id] = guest
        return guest.view()

    def answer(self, method, path, body, key):
        if path in self.canned:
            return self.canned[path]
        answer = self.by_key.get(key) or self.route(method, path.split("?")[0].split("/")[2:], body)
        if key:
            self.by_key[key] = answer
        return answer

    def route(self, method, parts, body):
        if not parts:
            return {**self.add(Guest(body)), "instruction": "Do it."}
        if parts[0] not in self.guests:
            raise Refusal(404, f"Episode {parts[0]} was not found")
        guest = self.guests[parts[0]]
        if method == "DELETE":
            guest.is_open = False
        if method != "POST":
            return guest.view()
        guest.require_at(body["generation"])
        if parts[1] == "steps":
            return guest.step(body)
        if parts[1] == "grade":
            return guest.grade(body.get("step"))
        step = body.get("step", len(guest.steps))
        parent = {"episodeId": guest.id, "step": step}
        return [self.add(Guest(guest.request, parent, guest.steps[:step])) for _ in range(body["count"])]


def once(path_end, action):
    """A hook for `before` or `after`, which acts at the first such call. An exception is raised."""
    left = [action]

    def hook(path):
        if path.endswith(path_end) and left:
            if isinstance(left.pop(), Exception):
                raise action
            action()

    return hook
