# Gemma 4. Its template puts a turn's text after the calls.
reasoning:
  start: <|channel>thought
  end: <channel|>
calls:
  trigger: <|tool_call>
  start: "<|tool_call>call:{name}{"
  end: "}<tool_call|>"
  arguments:
    key: "{key}:"
    separator: ","
    quote: <|"|>
  text_after: true
