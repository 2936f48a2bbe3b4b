# Mistral Nemo. The model may give a call its id.
calls:
  trigger: "[TOOL_CALLS]"
  list_start: "[TOOL_CALLS]["
  start: '{"name": "{name}", "arguments": '
  end: [', "id": "{id}"}', "}"]
  separator: ", "
  list_end: "]"
