# Whisper: an encoder over the log-mel spectrogram of 30 seconds of audio, and a decoder that attends to it.
# The logits include the rules of its output format, so that sampling needs no help from the host.
spec: 1
import: [nn, conv]

checkpoint:
  hf: {architecture: whisper, prefix: [model.decoder., decoder.], ignore: [model.encoder.*, encoder.*]}

params:
  layers:      {hf: decoder_layers}
  heads:       {hf: decoder_attention_heads}
  ffn:         {hf: decoder_ffn_dim}
  width:       {hf: d_model}
  vocab:       {hf: vocab_size}
  max_context: {hf: max_target_positions}
  tied:        {hf: tie_word_embeddings, default: true}
  activation:  {hf: activation_function, default: gelu, one_of: [gelu]}
  max_encoder_length: {hf: max_source_positions}

  mels:        {hf: num_mel_bins}
  sample_rate: {hf: preprocessor.sampling_rate, default: 16000}
  fft_size:    {hf: preprocessor.n_fft, default: 400}
  hop_length:  {hf: preprocessor.hop_length, default: 160}
  frames_per_timestamp: 2
  window_frames: frames_per_timestamp * max_encoder_length
  window_samples: (window_frames - 1) * hop_length + fft_size

  # The ids are in this order: text, end, start, languages, 5 control tokens, no_timestamps, timestamps.
  end_token:             {hf: eos_token_id}
  start_token:           {hf: decoder_start_token_id}
  no_timestamps_token:   {hf: generation.no_timestamps_token_id, default: vocab - max_encoder_length - 2}
  previous_text_token:   {hf: generation.prev_sot_token_id, default: no_timestamps_token - 2}
  transcribe_token:      {hf: generation.task_to_id.transcribe, default: no_timestamps_token - 4}
  translate_token:       {hf: generation.task_to_id.translate, default: no_timestamps_token - 5}
  is_multilingual:       {hf: generation.is_multilingual, default: vocab >= 51865}
  suppressed_tokens:     {hf: [generation.suppress_tokens, suppress_tokens], default: null}
  suppressed_at_start:   {hf: [generation.begin_suppress_tokens, begin_suppress_tokens], default: null}
  max_initial_timestamp: {hf: generation.max_initial_timestamp_index, default: max_encoder_length}
  first_timestamp: no_timestamps_token + 1
  masked: -1e30

# The encoder's layers have the same names under another prefix, but no cross-attention.
weights:
  embedding:  {shape: [vocab, width], hf: embed_tokens.weight}
  attn_gain:  {shape: [width],        hf: layers.*.self_attn_layer_norm.weight}
  attn_bias:  {shape: [width],        hf: layers.*.self_attn_layer_norm.bias}
  wq:         {shape: [width, width], hf: layers.*.self_attn.q_proj.weight}
  bq:         {shape: [width],        hf: layers.*.self_attn.q_proj.bias}
  wk:         {shape: [width, width], hf: layers.*.self_attn.k_proj.weight}
  wv:         {shape: [width, width], hf: layers.*.self_attn.v_proj.weight}
  bv:         {shape: [width],        hf: layers.*.self_attn.v_proj.bias}
  w_out:      {shape: [width, width], hf: layers.*.self_attn.out_proj.weight}
  b_out:      {shape: [width],        hf: layers.*.self_attn.out_proj.bias}
  cross_gain: {shape: [width],        hf: layers.*.encoder_attn_layer_norm.weight}
  cross_bias: {shape: [width],        hf: layers.*.encoder_attn_layer_norm.bias}
  cross_wq:   {shape: [width, width], hf: layers.*.encoder_attn.q_proj.weight}
  cross_bq:   {shape: [width],        hf: layers.*.encoder_attn.q_proj.bias}
  cross_wk:   {shape: [width, width], hf: layers.*.encoder_attn.k_proj.weight}
  cross_wv:   {shape: [width, width], hf: layers.*.encoder_attn.v_proj.weight}
  cross_bv:   {shape: [width],        hf: layers.*.encoder_attn.v_proj.bias}
  cross_wo:   {shape: [width, width], hf: layers.*.encoder_attn.out_proj.weight}
  cross_bo:   {shape: [width],        hf: layers.*.encoder_attn.out_proj.bias}
  ffn_gain:   {shape: [width],        hf: layers.*.final_layer_norm.weight}
  ffn_bias:   {shape: [width],        hf: layers.*.final_layer_norm.bias}
  w_up:       {shape: [ffn, width],   hf: layers.*.fc1.weight}
  b_up:       {shape: [ffn],          hf: layers.*.fc1.bias}
  w_down:     {shape: [width, ffn],   hf: layers.*.fc2.weight}
  b_down:     {shape: [width],        hf: layers.*.fc2.bias}
  final_gain: {shape: [width],        hf: layer_norm.weight}
  final_bias: {shape: [width],        hf: layer_norm.bias}
  head:       {shape: [vocab, width], hf: proj_out.weight, default: embedding, required: not tied}
  position_embedding: {shape: [max_context, width], hf: embed_positions.weight}

inputs:
  tokens: i32[T]
  positions: i32[T]
  encoded: f32[max_encoder_length, width]

blocks:
  project(x, weight, bias=null): split_heads(linear(x, weight, bias), width // heads)

  feed_forward(x, i):
    up: gelu(linear(layer_norm(x, ffn_gain[i], ffn_bias[i]), w_up[i], b_up[i]))
    return: linear(up, w_down[i], b_down[i])

  cross_attention(x, i):
    q: project(layer_norm(x, cross_gain[i], cross_bias[i]), cross_wq[i], cross_bq[i])
    k: encoder_cache(project(encoded, cross_wk[i]))
    v: encoder_cache(project(encoded, cross_wv[i], cross_bv[i]))
    return: linear(join_heads(attention(q, k, v)), cross_wo[i], cross_bo[i])

  layer(x, i):
    normed: layer_norm(x, attn_gain[i], attn_bias[i])
    k: cache(project(normed, wk[i]))
    v: cache(project(normed, wv[i], bv[i]))
    attended: attention(project(normed, wq[i], bq[i]), k, v)
    mixed: x + linear(join_heads(attended), w_out[i], b_out[i])
    crossed: mixed + cross_attention(mixed, i)
    return: crossed + feed_forward(crossed, i)

  # Slaney's mel scale is linear up to 1,000 Hz, which is 15 mels, and logarithmic above.
  mel_to_hertz(mel): where(mel < 15, mel * 200 / 3, 1000 * 6.4 ** ((mel - 15) / 27))

  # The mel power of each frame of `samples`, as [window_frames, mels].
  mel_spectrogram(samples):
    edges: mel_to_hertz(arange(mels + 2) * (15 + 27 * log(8) / log(6.4)) / (mels + 1))
    hertz: arange(fft_size // 2 + 1)[:, None] * sample_rate / fft_size
    rising: (hertz - edges[:-2]) / (edges[1:-1] - edges[:-2])
    falling: (edges[2:] - hertz) / (edges[2:] - edges[1:-1])
    filters: maximum(minimum(rising, falling), 0) * 2 / (edges[2:] - edges[:-2])
    hann: 0.5 - 0.5 * cos(2 * pi * arange(fft_size) / fft_size)
    spectrum: rfft(sliding_window_view(samples, fft_size)[::hop_length] * hann)
    return: (spectrum.real ** 2 + spectrum.imag ** 2) @ filters

  prefer_recent(score, head, query, key): score - 2 * (query - key)
  is_earlier(head, query, key): key < query

  # For each of the conditions [T], the latest earlier token at which it holds, or else the previous token.
  # One attention head finds each, and reads the bits of its id, which no cache format rounds.
  find_latest_tokens(conditions):
    count: len(conditions)
    q: broadcast_to(arange(count)[:, None] == arange(count), [T, count, count])
    bits: (tokens[:, None, None] >> arange(24)) & 1
    k: stack(conditions, -1)[:, None]
    found: attention(q, cache(k), cache(bits), 4 * max_context, score=prefer_recent, mask=is_earlier)
    return: sum(where(found > 0.5, 2.0 ** arange(24), 0), axis=-1)

  is_listed(ids): bincount(ids, minlength=vocab) > 0 if ids else zeros(vocab, bool)
  ends_prompt(token): translate_token <= token <= transcribe_token if is_multilingual else token == start_token

  # Unless the prompt ends with no_timestamps, each segment is a timestamp, text, and a later timestamp.
  # Only timestamps remain if their total probability exceeds that of every other token. A language follows the start.
  apply_format(scores):
    ids: arange(vocab)
    token: tokens[:, None]
    earlier: find_latest_tokens([tokens >= 0, tokens >= first_timestamp, tokens == no_timestamps_token])
    previous: earlier[:, :1]
    has_timestamps: (token != no_timestamps_token) & (earlier[:, 2:] != no_timestamps_token)
    is_timestamp: token >= first_timestamp
    closes: is_timestamp & (previous < first_timestamp) & ~ends_prompt(previous)
    min_text: where(ends_prompt(token), vocab, where(closes, end_token, 0))
    next_timestamp: where(closes, token, where(is_timestamp, vocab, earlier[:, 1:2] + 1))
    min_timestamp: maximum(where(ends_prompt(token), 0, next_timestamp), first_timestamp)
    max_timestamp: where(ends_prompt(token), first_timestamp + max_initial_timestamp, vocab)
    in_order: (min_text <= ids < no_timestamps_token) | (min_timestamp <= ids <= max_timestamp)
    is_suppressed: is_listed(suppressed_tokens) | is_listed(suppressed_at_start) & (token == no_timestamps_token)
    allowed: where(~is_suppressed & (in_order | ~has_timestamps), scores, masked)
    best_text: max(allowed[:, :first_timestamp], axis=-1, keepdims=true)
    odds: sum(exp(minimum(allowed[:, first_timestamp:] - best_text, 1)), axis=-1, keepdims=true)
    formatted: where(has_timestamps & (odds > 1) & (ids < first_timestamp), masked, allowed)
    languages: where((ids > start_token) & (ids < translate_token), scores, masked)
    return: where(token == start_token, languages, formatted) if is_multilingual else formatted

graph:
  embedded: embedding[tokens] + position_embedding[positions]
  hidden: repeat(layer, layers, embedded)
  logits: apply_format(layer_norm(hidden, final_gain, final_bias) @ head.T)

outputs: [logits]

entry_points:
  # The largest mel power in the first `frame_count` frames of a window.
  peak_power:
    inputs:
      samples: f32[window_samples]
      frame_count: i32
    graph:
      peak: max(where(arange(window_frames)[:, None] < frame_count, mel_spectrogram(samples), 0))
    outputs: [peak]

  encoder:
    prefix: [model.encoder., encoder.]
    params:
      layers: {hf: encoder_layers}
      heads:  {hf: encoder_attention_heads}
      ffn:    {hf: encoder_ffn_dim}
    weights:
      w_conv1: {shape: [width, mels, 3],  hf: conv1.weight}
      b_conv1: {shape: [width],           hf: conv1.bias}
      w_conv2: {shape: [width, width, 3], hf: conv2.weight}
      b_conv2: {shape: [width],           hf: conv2.bias}
      position_embedding: {shape: [max_encoder_length, width], hf: embed_positions.weight}
    inputs:
      samples: f32[window_samples]
      frame_count: i32
      recording_peak: f32   # the largest `peak` of all windows; 0 if this window is the whole recording
    blocks:
      layer(x, i):
        normed: layer_norm(x, attn_gain[i], attn_bias[i])
        attended: attention(project(normed, wq[i], bq[i]), project(normed, wk[i]), project(normed, wv[i], bv[i]))
        mixed: x + linear(join_heads(attended), w_out[i], b_out[i])
        return: mixed + feed_forward(mixed, i)
    graph:
      is_audio: arange(window_frames)[:, None] < frame_count
      power: where(is_audio, mel_spectrogram(samples), 0)
      min_power: maximum(1e-8 * maximum(max(power), recording_peak), 1e-10)
      features: where(is_audio, log(maximum(power, min_power)) / (4 * log(10)) + 1, 0)
      convolved: gelu(conv1d(features[None], w_conv1, b_conv1, padding=1))
      embedded: gelu(conv1d(convolved, w_conv2, b_conv2, stride=frames_per_timestamp, padding=1))[0] + position_embedding
      encoded: layer_norm(repeat(layer, layers, embedded), final_gain, final_bias)
    outputs: [encoded]
