# Mixture of experts: each token is routed to a few matrices of a stack, and reads only those.
spec: 1
import: [nn]

blocks:
  # The descending rank of each value along the last axis: the count of larger values, and equal ones at a lower index.
  # Counting takes quadratic work but a single pass, whereas a sort takes many.
  ranks(x):
    indices: arange(x.shape[-1])
    value: x[..., :, None]
    other: x[..., None, :]
    return: sum((other > value) | ((other == value) & (indices < indices[:, None])), axis=-1)

  # The values of x at the k largest keys of the last axis, largest key first, as [values, indices].
  top_k_by(x, keys, k):
    is_selected: ranks(keys)[..., None, :] == arange(k)[:, None]
    values: sum(where(is_selected, x[..., None, :], 0), axis=-1)
    return: "[values, max(where(is_selected, arange(x.shape[-1]), 0), axis=-1)]"

  top_k(x, k): top_k_by(x, x, k)

  # Routes by softmax probability, and returns [weights, indices]. With `normalize`, the k weights sum to 1.
  softmax_top_k(logits, k, normalize=true):
    top: top_k_by(logits if normalize else softmax(logits), logits, k)
    return: "[softmax(top[0]) if normalize else top[0], top[1]]"

  # Routes by sigmoid score plus `bias`, which affects only the selection, and returns [weights, indices].
  # The experts form `groups` groups. Only the `top_groups` groups whose two best experts score highest are eligible.
  sigmoid_top_k(logits, bias, k, normalize=true, scale=1, groups=1, top_groups=1, eps=1e-20):
    scores: sigmoid(logits)
    grouped: reshape(scores + bias, [len(logits), groups, -1])
    is_eligible: ranks(sum(where(ranks(grouped) < 2, grouped, 0), axis=-1))[..., None] < top_groups
    top: top_k_by(scores, scores + bias if top_groups >= groups else join_heads(where(is_eligible, grouped, -1e30)), k)
    weights: top[0] / (sum(top[0], axis=-1, keepdims=true) + eps) if normalize else top[0]
    return: "[weights * scale, top[1]]"

  # Multiplies each token by its selected matrices of w[experts, rows, columns]. The result is [tokens, k, rows].
  # `chosen` is i32[tokens, k], and x is [tokens, k, columns] or [tokens, 1, columns].
  routed(x, w, chosen): sum(w[chosen] * x[:, :, None, :], axis=-1)

  # The experts' outputs x[tokens, k, width], weighted by shares[tokens, k].
  blend(x, shares): sum(x * shares[:, :, None], axis=1)
