# Qwen3-Coder, Qwen3.5, Qwen4 and Nemotron 3. Qwen3-Coder sometimes omits the outer tags.
calls:
  trigger: <tool_call>
  start: ["<tool_call>\n<function={name}>\n", "<function={name}>\n"]
  end: ["</function>\n</tool_call>", </function>]
  arguments:
    key: <parameter={key}>
    value_start: "\n"
    value_end: "\n</parameter>\n"
