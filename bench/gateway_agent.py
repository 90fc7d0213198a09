"""Runs in a guest. Calls the gateway and the model's server by turns, and writes how long each call took."""

import json
import os
import socket
import sys
import time
from urllib.parse import urlsplit

direct_url, calls = sys.argv[1], int(sys.argv[2])
messages = [{"role": "system", "content": "Act. " * 400}, {"role": "user", "content": "Go."}]


def call(url: str) -> tuple[float, dict[str, str]]:
    """Over a bare socket, since an emulated guest takes longer over an HTTP library than the gateway does."""
    parts = urlsplit(url)
    body = json.dumps({"model": "scripted", "messages": messages}).encode()
    head = f"POST {parts.path}/chat/completions HTTP/1.0\r\ncontent-length: {len(body)}\r\n\r\n".encode()
    with socket.socket() as connection:
        began = time.time()
        connection.connect((parts.hostname, parts.port))
        connection.sendall(head + body)
        response = connection.makefile("rb").read()
        ms = 1000 * (time.time() - began)
    return ms, json.loads(response.partition(b"\r\n\r\n")[2])["choices"][0]["message"]


times: dict[str, list[int]] = {"direct": [], "gateway": []}
for number in range(calls):
    times["direct"].append(round(call(direct_url)[0]))
    ms, reply = call(os.environ["OPENAI_BASE_URL"])
    times["gateway"].append(round(ms))
    messages += [reply, {"role": "user", "content": f"Result {number}. " * 20}]
print(json.dumps(times))
