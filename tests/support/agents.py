"""A tool loop through each unmodified SDK, written as its documentation shows."""

import json

import anthropic
import openai

APIS = ("chat", "responses", "messages")
WEATHER = {
    "name": "get_weather",
    "description": "Get the current weather in a city.",
    "parameters": {
        "type": "object",
        "properties": {"city": {"type": "string", "description": "The city's name."}},
        "required": ["city"],
    },
}


def weather(name, arguments):
    return json.dumps({"temperature_c": 10 + len(arguments) % 17, "sky": "cloudy"})


class Agent:
    """`functions` are in chat's form. `extra` goes into every body."""

    def __init__(self, api, url, functions, *, stream=False, max_tokens=200, **extra):
        self._ask = getattr(self, f"_{api}")
        self._api, self._functions, self._stream = api, functions, stream
        self._limit, self._extra = max_tokens, extra
        options = {"api_key": "none", "max_retries": 0, "timeout": 600}
        self._sdk = (
            anthropic.Anthropic(base_url=url, **options)
            if api == "messages"
            else openai.OpenAI(base_url=f"{url}/v1", **options)
        )
        self.history, self.replies = [], []
        self.usage = []  # For each request: its prompt, cached and sampled tokens.

    def __enter__(self):
        return self

    def __exit__(self, *_):
        self._sdk.close()

    def run(self, question, run_tool, most=4):
        """Asks until the model calls no tool. Returns how many calls it made."""
        self.history.append({"role": "user", "content": question})
        count = 0
        for _ in range(most):
            if not (calls := self._ask()):
                break
            count += len(calls)
            self._answer([(call_id, run_tool(name, sent)) for call_id, name, sent in calls])
        return count

    def _answer(self, results):
        if self._api == "chat":
            self.history += [{"role": "tool", "tool_call_id": i, "content": r} for i, r in results]
        elif self._api == "responses":
            kind = "function_call_output"
            self.history += [{"type": kind, "call_id": i, "output": r} for i, r in results]
        else:
            blocks = [{"type": "tool_result", "tool_use_id": i, "content": r} for i, r in results]
            self.history.append({"role": "user", "content": blocks})

    def _chat(self):
        tools = [{"type": "function", "function": function} for function in self._functions]
        fields = {"model": "m", "messages": self.history, "tools": tools}
        fields |= {"max_tokens": self._limit, "extra_body": self._extra}
        if self._stream:
            state = openai.lib.streaming.chat.ChatCompletionStreamState()
            options = {"stream": True, "stream_options": {"include_usage": True}}
            for chunk in self._sdk.chat.completions.create(**fields, **options):
                state.handle_chunk(chunk)
            reply = state.current_completion_snapshot
        else:
            reply = self._sdk.chat.completions.create(**fields)
        usage, message = reply.usage, reply.choices[0].message
        cached = usage.prompt_tokens_details and usage.prompt_tokens_details.cached_tokens
        self.usage.append((usage.prompt_tokens, cached or 0, usage.completion_tokens))
        self.replies.append(reply)
        self.history.append(message)
        calls = message.tool_calls or ()
        return [(call.id, call.function.name, call.function.arguments) for call in calls]

    def _responses(self):
        tools = [{"type": "function", **function} for function in self._functions]
        fields = {"model": "m", "input": self.history, "tools": tools}
        fields |= {"max_output_tokens": self._limit, "extra_body": self._extra}
        if self._stream:
            *_, last = self._sdk.responses.create(**fields, stream=True)
            reply = last.response
        else:
            reply = self._sdk.responses.create(**fields)
        usage = reply.usage
        cached = usage.input_tokens_details.cached_tokens
        self.usage.append((usage.input_tokens, cached, usage.output_tokens))
        self.replies.append(reply)
        self.history += reply.output
        calls = [item for item in reply.output if item.type == "function_call"]
        return [(call.call_id, call.name, call.arguments) for call in calls]

    def _messages(self):
        tools = [
            {"name": f["name"], "description": f["description"], "input_schema": f["parameters"]}
            for f in self._functions
        ]
        fields = {"model": "m", "messages": self.history, "tools": tools}
        fields |= {"max_tokens": self._limit, "extra_body": self._extra}
        if self._stream:
            with self._sdk.messages.stream(**fields) as stream:
                reply = stream.get_final_message()
        else:
            reply = self._sdk.messages.create(**fields)
        usage = reply.usage
        cached = usage.cache_read_input_tokens
        self.usage.append((usage.input_tokens + cached, cached, usage.output_tokens))
        self.replies.append(reply)
        self.history.append({"role": "assistant", "content": reply.content})
        calls = [block for block in reply.content if block.type == "tool_use"]
        return [(call.id, call.name, json.dumps(call.input)) for call in calls]
