# LFM2.5: a Python list of calls.
calls:
  trigger: <|tool_call_start|>
  list_start: "<|tool_call_start|>["
  start: "{name}("
  end: )
  separator: ", "
  list_end: "]<|tool_call_end|>"
  arguments:
    key: "{key}="
    separator: ", "
    quote: "'"
  text_after: true
