# GLM-4.7.
calls:
  trigger: <tool_call>
  start: <tool_call>{name}
  end: </tool_call>
  arguments:
    key: <arg_key>{key}</arg_key>
    value_start: <arg_value>
    value_end: </arg_value>
