"""Calls the gateway with the makers' own SDKs, streamed and not, and prints what each made of the reply."""

import json

import anthropic
import openai

schema = {"type": "object", "properties": {"command": {"type": "string"}}}
asked = [{"role": "user", "content": "Go."}]
seen = {}

chat = openai.OpenAI(max_retries=0).chat.completions
request = {
    "model": "m",
    "messages": asked,
    "tools": [{"type": "function", "function": {"name": "bash", "parameters": schema}}],
}
with chat.stream(**request) as stream:
    replies = {"openai": chat.create(**request), "openai streamed": stream.get_final_completion()}
for name, reply in replies.items():
    message = reply.choices[0].message
    calls = [[call.id, call.function.name, json.loads(call.function.arguments)] for call in message.tool_calls]
    seen[name] = [message.reasoning_content, message.content, calls, reply.usage.completion_tokens]

messages = anthropic.Anthropic(max_retries=0).messages
request = {"model": "m", "max_tokens": 99, "messages": asked, "tools": [{"name": "bash", "input_schema": schema}]}
with messages.stream(**request) as stream:
    replies = {"anthropic streamed": stream.get_final_message(), "anthropic": messages.create(**request)}
for name, reply in replies.items():
    thought, text, *uses = reply.content
    assert reply.stop_reason == "tool_use"
    seen[name] = [
        thought.thinking,
        text.text,
        [[use.id, use.name, use.input] for use in uses],
        reply.usage.output_tokens,
    ]

results = [{"type": "tool_result", "tool_use_id": use.id, "content": "ok"} for use in uses]
history = [*asked, {"role": "assistant", "content": reply.content}, {"role": "user", "content": results}]
try:
    messages.create(**{**request, "messages": history})
except anthropic.BadRequestError as error:
    seen["refusal"] = error.body["error"]["message"]
print(json.dumps(seen))
