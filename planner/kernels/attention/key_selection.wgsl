{# A candidate is the bits of a score, which is not negative, and a block index. The first half of `candidates` holds the
   best so far in descending order, and the second half a new chunk. #}

%% macro sort_functions(config, problem)
%% set chunk_size = problem.chunk_size
const NO_CANDIDATE = vec2(0u, 0xffffffffu);
// Moves the candidate with the higher score to `low`. Ties go to the lower block.
fn compare_exchange(low: u32, high: u32) {
  let a = candidates[low];
  let b = candidates[high];
  if (b.x > a.x || (b.x == a.x && b.y < a.y)) { candidates[low] = b; candidates[high] = a; }
}
// A bitonic sort of the chunk, whose sorted runs have `run_length` candidates. Its last merge is with the best so far.
fn merge_chunk(tid: u32, run_length: u32) {
  for (var length = run_length; length <= {{ chunk_size }}u; length *= 2u) {
    for (var stride = length; stride > 0u; stride /= 2u) {
      workgroupBarrier();
      let start = select({{ chunk_size }}u, 0u, length == {{ chunk_size }}u);
      let partner_mask = select(stride, 2u * stride - 1u, stride == length);
      %% for offset in range(0, chunk_size, config.threads)
      {{ "if (stride == %du) " % chunk_size if offset >= chunk_size // 2 }}{
        let pair = tid + {{ offset }}u;
        let low = start + 2u * pair - (pair & (stride - 1u));
        compare_exchange(low, low ^ partner_mask);
      }
      %% endfor
    }
  }
  workgroupBarrier();
}
%% endmacro

%% macro score_blocks(config, problem, metadata, read_query, keys, page_size)
%% set chunk_size, vector_count = problem.chunk_size, problem.head_size // 8
%% set offsets, heads = range(0, chunk_size, config.threads), range(problem.head_count)
let token = group / {{ config.splits }}u;
let block_count = (u32({{ metadata.positions }}(token)) + 1u) / {{ problem.block_size }}u;
let page_table_offset = u32({{ metadata.sequence_indices }}(token)) * {{ problem.max_kv_length // page_size }}u;
for (var vector = tid; vector < {{ problem.head_count * vector_count }}u; vector += {{ config.threads }}u) {
  let first = (token * {{ problem.head_count * vector_count }}u + vector) * 8u;
  queries[vector] = mat2x4({% for index in range(8) %}{{ read_query }}(first + {{ index }}u), {% endfor %});
}
{% for offset in offsets %}candidates[tid + {{ offset }}u] = NO_CANDIDATE; {% endfor %}
workgroupBarrier();
for (var first_block = group % {{ config.splits }}u * {{ chunk_size }}u; first_block < block_count; first_block += {{ config.splits * chunk_size }}u) {
  %% for offset in offsets
  let block{{ offset }} = first_block + tid + {{ offset }}u;
  let position{{ offset }} = min(block{{ offset }} + 1u, block_count) * {{ problem.block_size }}u - 1u;
  let row{{ offset }} = u32({{ metadata.page_table }}(page_table_offset + position{{ offset }} / {{ page_size }}u)) * {{ page_size }}u + position{{ offset }} % {{ page_size }}u;
  {% for head in heads %}var product{{ offset }}_{{ head }} = 0.0; {% endfor %}
  %% endfor
  for (var vector = 0u; vector < {{ vector_count }}u; vector++) {
    %% for offset in offsets
    let key{{ offset }} = {{ keys.unpack_function }}({{ keys.emit_load("row" ~ offset, "vector") }});
    %% endfor
    %% for head in heads
    let query{{ head }} = queries[{{ head * vector_count }}u + vector];
    {% for offset in offsets %}product{{ offset }}_{{ head }} = add_dot8(product{{ offset }}_{{ head }}, query{{ head }}, key{{ offset }}); {% endfor %}
    %% endfor
  }
  %% for offset in offsets
  let score{{ offset }} = {% for head in heads %}{{ " + " if head }}max(product{{ offset }}_{{ head }}, 0.0){% endfor %};
  candidates[tid + {{ chunk_size + offset }}u] = select(NO_CANDIDATE, vec2(bitcast<u32>(score{{ offset }}) & 0x7fffffffu, block{{ offset }}), block{{ offset }} < block_count);
  %% endfor
  merge_chunk(tid, 1u);
}
%% for offset in offsets if config.splits > 1
split_candidates[group * {{ chunk_size }}u + tid + {{ offset }}u] = candidates[tid + {{ offset }}u];
%% endfor
%% endmacro

%% macro merge_splits(config, problem)
let token = group;
for (var split = 0u; split < {{ config.splits }}u; split++) {
  %% for offset in range(0, problem.chunk_size, config.threads)
  candidates[min(split, 1u) * {{ problem.chunk_size }}u + tid + {{ offset }}u] = split_candidates[(token * {{ config.splits }}u + split) * {{ problem.chunk_size }}u + tid + {{ offset }}u];
  %% endfor
  if (split > 0u) { merge_chunk(tid, {{ problem.chunk_size }}u); }
}
%% endmacro

{# The positions of the selected blocks, then those of the unfinished block. #}
%% macro store_positions(config, problem, read_position, output)
%% set block_size = problem.block_size
%% set budget = problem.selected_block_count * block_size
let length = u32({{ read_position }}(token)) + 1u;
for (var index = tid; index < {{ budget + block_size - 1 }}u; index += {{ config.threads }}u) {
  let block = select(length / {{ block_size }}u, candidates[index / {{ block_size }}u].y, index < {{ budget }}u);
  let position = block * {{ block_size }}u + index % {{ block_size }}u;
  {{ output }}[token * {{ budget + block_size - 1 }}u + index] = select(-1, i32(position), block != NO_CANDIDATE.y && position < length);
}
%% endmacro
