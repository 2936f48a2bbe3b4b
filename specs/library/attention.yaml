# Values for the `score` and `mask` arguments of attention(...), as in `attention(q, k, v, score=soft_cap(50))`.
spec: 1

blocks:
  capped_score(score, head, query, key, cap): cap * tanh(score * (1 / cap))

  # Limits each score to the range from -cap to cap. A null cap leaves the scores unchanged.
  soft_cap(cap): partial(capped_score, cap=cap) if cap else null

  alibi_score(score, head, query, key, slopes): score - slopes[head] * abs(query - key)

  # Subtracts the distance between the query and the key, times the head's slope.
  alibi(slopes): partial(alibi_score, slopes=slopes)

  relative_score(score, head, query, key, table):
    reach: table.shape[1] // 2
    return: score + table[head, clip(key - query, -reach, reach) + reach]

  # Adds `table[head, key - query + reach]`, for a table of [heads, 2 * reach + 1]. Farther keys use its edges.
  relative_bias(table): partial(relative_score, table=table)

  is_prefix_or_past(head, query, key, length): (key < length) | (key <= query)

  # Every query sees the first `length` keys, and its own past. It requires attention that is not causal.
  prefix_mask(length): partial(is_prefix_or_past, length=length)
