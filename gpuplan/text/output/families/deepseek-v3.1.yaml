# DeepSeek-V3.1.
calls:
  trigger: <｜tool▁calls▁begin｜>
  list_start: <｜tool▁calls▁begin｜>
  start: <｜tool▁call▁begin｜>{name}<｜tool▁sep｜>
  end: <｜tool▁call▁end｜>
  list_end: <｜tool▁calls▁end｜>
