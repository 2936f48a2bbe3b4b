"""A conversation in each chat protocol, through its official client."""

import json

import anthropic
from openai.lib.streaming.chat import ChatCompletionStreamState

from tests.support.chat.chat_templates import FUNCTIONS, QUESTION, THINKING, TOOLS, Turn


def create_anthropic_client(client, **options):
    url = f"http://127.0.0.1:{client.port}"
    return anthropic.Anthropic(base_url=url, **{"api_key": "none", "max_retries": 0, "timeout": 60, **options})


class ChatCompletionsConversation:
    """`request_turn` sets `token_counts` to (cached, total). `add_results` appends a result for each tool call."""

    def __init__(self, client):
        self.client, self.history = client, list(QUESTION)

    def request_turn(self, stream):
        fields = {
            "model": "any",
            "messages": self.history,
            "tools": TOOLS,
            "extra_body": {"chat_template_kwargs": THINKING},
        }
        if stream:
            state = ChatCompletionStreamState()
            for chunk in self.client.chat.completions.create(
                stream=True, stream_options={"include_usage": True}, **fields
            ):
                state.handle_chunk(chunk)
            reply = state.current_completion_snapshot
        else:
            reply = self.client.chat.completions.create(**fields)
        self.message, self.token_counts = (
            reply.choices[0].message,
            (reply.usage.prompt_tokens_details.cached_tokens, reply.usage.total_tokens),
        )
        calls = [(call.function.name, json.loads(call.function.arguments)) for call in self.message.tool_calls or ()]
        assert reply.choices[0].finish_reason == ("tool_calls" if calls else "stop")
        reasoning = getattr(self.message, "reasoning", "")
        assert reasoning == getattr(self.message, "reasoning_content", "")
        return Turn(reasoning, self.message.content or "", calls)

    def add_results(self):
        results = [{"role": "tool", "tool_call_id": call.id, "content": "ok"} for call in self.message.tool_calls]
        self.history += [self.message, *results]


class ResponsesConversation(ChatCompletionsConversation):
    def request_turn(self, stream):
        tools = [{"type": "function", **function} for function in FUNCTIONS]
        fields = {
            "model": "any",
            "input": self.history,
            "tools": tools,
            "extra_body": {"chat_template_kwargs": THINKING},
        }
        if stream:
            with self.client.responses.stream(**fields) as event_stream:
                events, reply = list(event_stream), event_stream.get_final_response()
            for index, item in enumerate(reply.output):
                deltas = [event.delta for event in events if hasattr(event, "delta") and event.output_index == index]
                assert "".join(deltas) == (item.arguments if item.type == "function_call" else item.content[0].text)
        else:
            reply = self.client.responses.create(**fields)
        self.items, self.token_counts = (
            reply.output,
            (reply.usage.input_tokens_details.cached_tokens, reply.usage.total_tokens),
        )
        assert reply.status == "completed"
        return Turn(
            "".join(item.content[0].text for item in reply.output if item.type == "reasoning"),
            reply.output_text,
            [(item.name, json.loads(item.arguments)) for item in reply.output if item.type == "function_call"],
        )

    def add_results(self):
        call_ids = [item.call_id for item in self.items if item.type == "function_call"]
        self.history += [
            *self.items,
            *({"type": "function_call_output", "call_id": id, "output": "ok"} for id in call_ids),
        ]


class MessagesConversation(ChatCompletionsConversation):
    def request_turn(self, stream):
        tools = [
            {
                "name": function["name"],
                "description": "",
                "input_schema": function.get("parameters", {"type": "object"}),
            }
            for function in FUNCTIONS
        ]
        fields = {
            "model": "any",
            "messages": self.history,
            "tools": tools,
            "max_tokens": 2000,
            "thinking": {"type": "adaptive"},
        }
        with create_anthropic_client(self.client) as client:
            if stream:
                with client.messages.stream(**fields) as event_stream:
                    reply = event_stream.get_final_message()
            else:
                reply = client.messages.create(**fields)
        self.blocks, cached_count = reply.content, reply.usage.cache_read_input_tokens
        self.token_counts = cached_count, cached_count + reply.usage.input_tokens + reply.usage.output_tokens
        calls = [(block.name, block.input) for block in reply.content if block.type == "tool_use"]
        assert reply.stop_reason == ("tool_use" if calls else "end_turn")
        return Turn(
            *("".join(getattr(block, name, "") for block in reply.content) for name in ("thinking", "text")), calls
        )

    def add_results(self):
        call_ids = [block.id for block in self.blocks if block.type == "tool_use"]
        results = [{"type": "tool_result", "tool_use_id": call_id, "content": "ok"} for call_id in call_ids]
        self.history += [{"role": "assistant", "content": self.blocks}, {"role": "user", "content": results}]


CONVERSATION_TYPES = (ChatCompletionsConversation, ResponsesConversation, MessagesConversation)
