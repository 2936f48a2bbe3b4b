"""The syntax of a chat model's reasoning, text and tool calls, with its parser and its grammar."""
