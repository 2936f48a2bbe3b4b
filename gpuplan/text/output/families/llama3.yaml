# Llama 3.1 to 3.3. The call is the whole answer.
calls:
  trigger: <|python_tag|>
  start:
    - '{"name": "{name}", "parameters": '
    - '{"type": "function", "name": "{name}", "parameters": '
    - '<|python_tag|>{"name": "{name}", "parameters": '
    - '<|python_tag|>{"type": "function", "name": "{name}", "parameters": '
  end: "}"
  parallel: false
  text_before: false
