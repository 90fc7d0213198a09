"""An agent for tests, which runs in a guest. Each result shows what only this process remembers."""

import json
import os
import subprocess
import sys
from http.client import HTTPConnection
from urllib.parse import urlsplit

gateway = urlsplit(os.environ["OPENAI_BASE_URL"])
birth = os.urandom(4).hex()
tools = [{"type": "function", "function": {"name": "bash", "parameters": {"type": "object"}}}]
messages = [{"role": "system", "content": "Act."}, {"role": "user", "content": os.environ["COPPICE_INSTRUCTION"]}]

while True:
    connection = HTTPConnection(gateway.netloc)
    body = {"model": "ignored", "seed": 1, "messages": messages, "tools": tools}
    connection.request("POST", f"{gateway.path}/chat/completions", json.dumps(body))
    response = connection.getresponse()
    reply = json.load(response)
    if response.status != 200:
        sys.exit(f"{response.status} {reply['error']['code']}")
    message = reply["choices"][0]["message"]
    if "tool_calls" not in message:
        print("finished")
        break
    messages.append(message)
    for call in message["tool_calls"]:
        command = json.loads(call["function"]["arguments"])["command"]
        seen = subprocess.run(["bash", "-c", command], capture_output=True, text=True, check=False)
        content = f"{birth} {len(messages)}: {seen.stdout}{seen.stderr}"
        messages.append({"role": "tool", "tool_call_id": call["id"], "content": content})
