# Devstral and Ministral 3.
reasoning:
  start: "[THINK]"
  end: "[/THINK]"
calls:
  trigger: "[TOOL_CALLS]"
  start: "[TOOL_CALLS]{name}[ARGS]"
