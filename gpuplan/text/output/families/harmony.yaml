# gpt-oss. The template writes a call's recipient before the channel, and the model usually writes it after.
message_start: <|start|>assistant
reasoning:
  start: <|channel|>analysis<|message|>
  end: <|end|>
  efforts: [low, medium, high]
text:
  start:
    - <|channel|>final<|message|>
    - <|channel|>final <|constrain|>json<|message|>
    - <|channel|>commentary<|message|>
  end: <|end|>
calls:
  trigger: [<|channel|>commentary to=, <|channel|>analysis to=]
  start:
    - to=functions.{name}<|channel|>commentary json<|message|>
    - to=functions.{name}<|channel|>commentary <|constrain|>json<|message|>
    - <|channel|>commentary to=functions.{name} <|constrain|>json<|message|>
    - <|channel|>commentary to=functions.{name} json<|message|>
    - <|channel|>commentary to=functions.{name}<|message|>
    - <|channel|>analysis to=functions.{name} <|constrain|>json<|message|>
  parallel: false
  text_before: false
