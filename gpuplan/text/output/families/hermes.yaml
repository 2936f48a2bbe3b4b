# Qwen2.5, Qwen3, Granite 4 and Hermes.
calls:
  trigger: <tool_call>
  start: "<tool_call>\n{\"name\": \"{name}\", \"arguments\": "
  end: "}\n</tool_call>"
