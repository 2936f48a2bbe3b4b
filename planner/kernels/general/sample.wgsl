%% set read_logit, read_maximum, read_parameter = readers
const THREADS = {{ threads }}u;
const BLOCK_COUNT = {{ block_count }}u;
const BLOCK_SIZE = {{ block_size }}u;
const VOCABULARY_SIZE = {{ vocabulary_size }}u;
// fixed-point weight of the most probable token; the sum over all candidates fits in a u32
const WEIGHT_SCALE = 8388608.0;
var<workgroup> partial_argmax: array<array<vec2<u32>, 16>, THREADS / 16u + 1u>;
var<workgroup> thread_keys: array<array<u32, 4>, THREADS / 4u>;
var<workgroup> partial_sums: array<vec2<f32>, THREADS + 16u>;
var<workgroup> candidate_blocks: array<u32, THREADS>;
var<workgroup> candidates: array<array<vec4<u32>, 16>, THREADS / 16u>;  // (sort key, token, weight)
var<workgroup> top_k_weight: atomic<u32>;
var<workgroup> retained_weight: atomic<u32>;
var<workgroup> candidate_block_count: atomic<u32>;
var<workgroup> candidate_count: atomic<u32>;
var<workgroup> final_argmax: vec2<u32>;
var<workgroup> broadcast_value: u32;
var<private> sequence: u32 = 0u;
var<private> max_logit: f32 = 0.0;
var<private> temperature: f32 = 1.0;

%% if rng_state_buffer
fn {{ read_rng_state }}(index: u32) -> i32 { return {{ rng_state_buffer }}[index]; }
%% endif

// Logits are compared as integer sort keys. The key 0 is below that of every number.
fn get_logit_key(token: u32) -> u32 {
  return select(0u, sort_key_f32({{ read_logit }}(sequence * VOCABULARY_SIZE + min(token, VOCABULARY_SIZE - 1u))), token < VOCABULARY_SIZE);
}

fn get_block_key(block: u32) -> u32 {
  return select(0u, sort_key_f32({{ read_maximum }}(sequence * BLOCK_COUNT + min(block, BLOCK_COUNT - 1u))), block < BLOCK_COUNT);
}

fn key_to_logit(sort_key: u32) -> f32 {
  return bitcast<f32>(select(0x80000000u | (0x80000000u - sort_key), sort_key - 0x80000000u, sort_key >= 0x80000000u));
}

fn key_to_weight(sort_key: u32) -> f32 { return exp(max((key_to_logit(sort_key) - max_logit) / temperature, -80.0)); }

fn mix_bits(value: u32) -> u32 {
  var x = value;
  x = (x ^ (x >> 16u)) * 0x7feb352du;
  x = (x ^ (x >> 15u)) * 0x846ca68bu;
  return x ^ (x >> 16u);
}

// Returns the `value` of thread 0 in every thread.
fn broadcast(tid: u32, value: u32) -> u32 {
  if (tid == 0u) { broadcast_value = value; }
  return workgroupUniformLoad(&broadcast_value);
}

// Returns the count and total weight of this thread's tokens with keys of at least `min_key`, and the token at which
// the cumulative weight exceeds `target_weight`.
struct TokenSums { sums: vec2<f32>, token: u32 }
fn sum_thread_tokens(tid: u32, min_key: u32, target_weight: f32) -> TokenSums {
  var result = TokenSums(vec2(0.0), 0u);
  for (var block = tid; block < BLOCK_COUNT; block += THREADS) {
    if (get_block_key(block) < min_key) { continue; }
    for (var token = block * BLOCK_SIZE; token < (block + 1u) * BLOCK_SIZE; token += 4u) {
      %% for i in range(4)
      let sort_key{{ i }} = get_logit_key(token + {{ i }}u);
      if (sort_key{{ i }} >= min_key) {
        result.token = select(result.token, token + {{ i }}u, result.sums.y <= target_weight);
        result.sums += vec2(1.0, key_to_weight(sort_key{{ i }}));
      }
      %% endfor
    }
  }
  return result;
}

fn sum_tokens(tid: u32, min_key: u32) -> vec2<f32> {
  workgroupBarrier();
  partial_sums[tid] = sum_thread_tokens(tid, min_key, 0.0).sums;
  workgroupBarrier();
  if (tid < 16u) {
    var sums = vec2(0.0);
    for (var thread_index = tid; thread_index < THREADS; thread_index += 16u) { sums += partial_sums[thread_index]; }
    partial_sums[THREADS + tid] = sums;
  }
  workgroupBarrier();
  var sums = vec2(0.0);
  for (var thread_index = loop_start; thread_index < 16u; thread_index++) { sums += partial_sums[THREADS + thread_index]; }
  return sums;
}

// Bisects for the highest key from `min_key` to `max_key` that retains the count and weight in `required`.
fn find_threshold(tid: u32, min_key: u32, max_key: u32, required: vec2<f32>) -> u32 {
  var low = min_key;
  var high = max_key;
  while (low < high) {
    let middle = high - (high - low) / 2u;
    if (broadcast(tid, u32(all(sum_tokens(tid, middle) >= required))) == 1u) { low = middle; } else { high = middle - 1u; }
  }
  return low;
}

// Collects the top-k candidates and returns their count. Each candidate, and the maximum of its block, is at least the
// k-th largest of the per-thread maxima.
fn collect_candidates(tid: u32, thread_max_key: u32, k: u32) -> u32 {
  // The thread index in the lowest bits breaks ties.
  let key = (thread_max_key & ~(THREADS - 1u)) | tid;
  var ranks = vec4(0u);
  // This kernel runs once per step with a cold instruction cache, so a loop is faster than unrolled code.
  for (var first = loop_start; first < THREADS / 4u; first += 4u) {
    %% for i in range(4)
    ranks += vec4<u32>(vec4({% for j in range(4) %}thread_keys[first + {{ i }}u][{{ j }}]{{ ", " if not loop.last }}{% endfor %}) > vec4(key));
    %% endfor
  }
  if (ranks.x + ranks.y + ranks.z + ranks.w == k - 1u) {
    broadcast_value = max(key - tid, 1u);
    // Not every driver zeroes workgroup memory.
    atomicStore(&candidate_block_count, 0u);
    atomicStore(&candidate_count, 0u);
    atomicStore(&top_k_weight, 0u);
    atomicStore(&retained_weight, 0u);
  }
  let min_key = workgroupUniformLoad(&broadcast_value);
  for (var first = tid; first < BLOCK_COUNT && thread_max_key >= min_key; first += THREADS * 16u) {
    var match_mask = 0u;
    %% for i in range(16)
    match_mask |= u32(get_block_key(first + {{ i * threads }}u) >= min_key) << {{ i }}u;
    %% endfor
    for (; match_mask != 0u; match_mask &= match_mask - 1u) {
      let bit = firstTrailingBit(match_mask);
      candidate_blocks[min(atomicAdd(&candidate_block_count, 1u), THREADS - 1u)] = first + bit * THREADS;
    }
  }
  workgroupBarrier();
  let matched_block_count = atomicLoad(&candidate_block_count);
  for (var index = tid * 8u; index < min(matched_block_count, THREADS) * BLOCK_SIZE; index += THREADS * 8u) {
    let token = candidate_blocks[index / BLOCK_SIZE] * BLOCK_SIZE + index % BLOCK_SIZE;
    var match_mask = 0u;
    %% for i in range(8)
    match_mask |= u32(get_logit_key(token + {{ i }}u) >= min_key) << {{ i }}u;
    %% endfor
    for (; match_mask != 0u; match_mask &= match_mask - 1u) {
      let candidate_token = token + firstTrailingBit(match_mask);
      let sort_key = get_logit_key(candidate_token);
      // Integer sums do not depend on the order of addition, so a seed always samples the same token.
      let entry = vec4(sort_key, candidate_token, u32(key_to_weight(sort_key) * WEIGHT_SCALE), 0u);
      let slot = min(atomicAdd(&candidate_count, 1u), THREADS - 1u);
      candidates[slot / 16u][slot % 16u] = entry;
    }
  }
  workgroupBarrier();
  return broadcast(tid, max(matched_block_count, atomicLoad(&candidate_count)));
}

// Each thread computes the rank of one candidate and the total weight of the candidates before it.
fn sample_candidates(tid: u32, count: u32, k: u32, top_p: f32, min_p: f32, random_fraction: f32) -> u32 {
  let entry = candidates[tid / 16u][tid % 16u];
  var rank = 0u;
  var preceding_weight = 0u;
  for (var row = 0u; row * 16u < count && tid < count; row++) {
    %% for i in range(16)
    let other{{ i }} = candidates[row][{{ i }}];
    let precedes{{ i }} = u32(row * 16u + {{ i }}u < count) & u32((other{{ i }}.x > entry.x) | ((other{{ i }}.x == entry.x) & (other{{ i }}.y < entry.y)));
    rank += precedes{{ i }};
    preceding_weight += precedes{{ i }} * other{{ i }}.z;
    %% endfor
  }
  let in_top_k = tid < count && rank < k;
  if (in_top_k) { atomicMax(&top_k_weight, preceding_weight + entry.z); }
  workgroupBarrier();
  let passes_filters = f32(preceding_weight) < top_p * f32(atomicLoad(&top_k_weight)) && f32(entry.z) >= min_p * WEIGHT_SCALE;
  let is_retained = in_top_k && (passes_filters || rank == 0u);
  if (is_retained) { atomicMax(&retained_weight, preceding_weight + entry.z); }
  workgroupBarrier();
  let total = atomicLoad(&retained_weight);
  let target_weight = min(u32(random_fraction * f32(total)), total - 1u);
  if (is_retained && preceding_weight <= target_weight && target_weight - preceding_weight < entry.z) { broadcast_value = entry.y; }
  return workgroupUniformLoad(&broadcast_value);
}

fn sample_vocabulary(tid: u32, max_key: u32, k: f32, top_p: f32, min_p: f32, random_fraction: f32) -> u32 {
  // Below this key, the total weight of a million tokens is less than the precision of f32.
  var min_key = broadcast(tid, min(max_key, sort_key_f32(max_logit - 32.0 * temperature)));
  if (k > 0.0) { min_key = find_threshold(tid, min_key, max_key, vec2(k, 0.0)); }
  if (top_p < 1.0) { min_key = find_threshold(tid, min_key, max_key, vec2(0.0, top_p * sum_tokens(tid, min_key).y)); }
  if (min_p > 0.0) { min_key = clamp(sort_key_f32(max_logit + temperature * log(min_p)), min_key, max_key); }
  let target_weight = random_fraction * sum_tokens(tid, min_key).y;
  var token = 0u;
  if (tid == 0u) {
    var owner = 0u;
    var preceding_weight = 0.0;
    var cumulative_weight = 0.0;
    for (var thread_index = loop_start; thread_index < THREADS && cumulative_weight <= target_weight; thread_index++) {
      if (partial_sums[thread_index].x > 0.0) { owner = thread_index; preceding_weight = cumulative_weight; }
      cumulative_weight += partial_sums[thread_index].y;
    }
    token = sum_thread_tokens(owner, min_key, target_weight - preceding_weight).token;
  }
  return token;
}

// Only the result of thread 0 is valid. It is -1 if the largest logit is not finite.
fn sample_token(row: u32, tid: u32) -> i32 {
  sequence = row;
  temperature = {{ read_parameter }}(row * 4u);
  let k = {{ read_parameter }}(row * 4u + 1u);
  let top_p = {{ read_parameter }}(row * 4u + 2u);
  let min_p = {{ read_parameter }}(row * 4u + 3u);
  let seed = mix_bits(u32({{ read_rng_state }}(row * 2u)) + 0x9e3779b9u);
  let random_fraction = f32(mix_bits(seed ^ mix_bits(u32({{ read_rng_state }}(row * 2u + 1u)))) >> 8u) / 16777216.0;

  var argmax = vec2(0u, 0xffffffffu);
  for (var first = tid; first < BLOCK_COUNT; first += THREADS * 16u) {
    %% for i in range(16)
    %% set block = "first + " ~ i * threads ~ "u"
    argmax = combine_argmax(argmax, vec2(get_block_key({{ block }}), {{ block }}));
    %% endfor
  }
  let thread_max_key = argmax.x;
  thread_keys[tid / 4u][tid % 4u] = (thread_max_key & ~(THREADS - 1u)) | tid;
  partial_argmax[tid / 16u][tid % 16u] = argmax;
  workgroupBarrier();
  if (tid < 16u) {
    for (var thread_index = loop_start; thread_index < THREADS / 16u; thread_index++) { argmax = combine_argmax(argmax, partial_argmax[thread_index][tid]); }
    partial_argmax[THREADS / 16u][tid] = argmax;
  }
  workgroupBarrier();
  if (tid == 0u) {
    for (var thread_index = loop_start; thread_index < 16u; thread_index++) { argmax = combine_argmax(argmax, partial_argmax[THREADS / 16u][thread_index]); }
    final_argmax = argmax;
  }
  argmax = workgroupUniformLoad(&final_argmax);
  max_logit = key_to_logit(argmax.x);

  var token = 0u;
  if (temperature == 0.0) {
    if (tid == 0u) {
      var block_argmax = vec2(0u, 0xffffffffu);
      %% for i in range(block_size)
      block_argmax = combine_argmax(block_argmax, vec2(get_logit_key(argmax.y * BLOCK_SIZE + {{ i }}u), argmax.y * BLOCK_SIZE + {{ i }}u));
      %% endfor
      token = block_argmax.y;
    }
  } else {
    var count = THREADS + 1u;
    if (k > 0.0 && k <= f32(THREADS / 2u)) { count = collect_candidates(tid, thread_max_key, u32(k)); }
    if (count > THREADS) {
      token = sample_vocabulary(tid, argmax.x, k, top_p, min_p, random_fraction);
    } else {
      token = sample_candidates(tid, count, u32(k), top_p, min_p, random_fraction);
    }
  }
  return select(-1, i32(token), argmax.x > 0x00800000u && argmax.x < 0xff800000u);
}
