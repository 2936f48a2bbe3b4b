%% from "codegen/stage_emitter.wgsl" import all_reduce, begin_accumulator_group, end_accumulator_group, clamp_index
%% from "codegen/dequantization.wgsl" import dequantize_vec8, accumulate_block_dot
%% set rows, tokens, unroll_indices = range(config.rows), range(config.tokens), range(config.unroll)
%% set stride = config.lanes * config.unroll

%% macro chunk_index(accumulator_group, unroll_index)
{%- set index = "first_chunk + " ~ unroll_index * config.lanes ~ "u" -%}
{{ "min(" ~ index ~ ", " ~ (accumulator_group.chunk_count - 1) ~ "u)" if is_past_end(accumulator_group, unroll_index) else index }}
{%- endmacro %}

%% macro is_past_end(accumulator_group, unroll_index)
{{- "yes" if accumulator_group.chunk_count % stride and (unroll_index + 1) * config.lanes > accumulator_group.chunk_count % stride -}}
%% endmacro

%% macro load_chunks(accumulator_group, keyword)
%% for unroll_index in unroll_indices
%% for reader in accumulator_group.readers
%% set matmul_index = loop.index0
%% for row_offset in rows
{{ keyword }} w{{ matmul_index }}_{{ row_offset }}_{{ unroll_index }} = {{ reader }}(w_row{{ row_offset }}, {{ chunk_index(accumulator_group, unroll_index) }});
%% endfor
%% endfor
%% endfor
%% for unroll_index in unroll_indices if is_x_prefetched
%% for token in tokens
{{ keyword }} x{{ token }}_{{ unroll_index }}_0 = {{ read_x }}(x_row{{ token }}, {{ chunk_index(accumulator_group, unroll_index) }});
%% endfor
%% endfor
%% endmacro

%% set reduction_group_count = config.threads // config.lanes
let row0 = group % row_tile_count * {{ config.tokens }}u;
let column_tile = group / row_tile_count;
%% if prologue and accumulator_groups | length > 1
{{ prologue }}
workgroupBarrier();
%% endif
let reduction_group = tid / {{ config.span }}u % {{ reduction_group_count }}u;
let lane_index = tid / {{ config.span * reduction_group_count }}u * {{ config.span }}u + tid % {{ config.span }}u;
%% for token in tokens
let x_row{{ token }} = {{ clamp_index("row0 + " ~ token ~ "u", problem.row_count, config.tokens) }};
%% endfor
%% for accumulator_group in accumulator_groups
%% set tile, weights = accumulator_group.main_loop.tile, accumulator_group.weight_group.weights
{{ begin_accumulator_group(accumulator_group, loop) }}
  %% for row_offset in rows
  %% set row = "col0 + reduction_group + " ~ row_offset * reduction_group_count ~ "u"
  let w_row{{ row_offset }} = {{ problem.emit_weight_row(accumulator_group.weight_group, "row0", clamp_index(row, tile.total_columns, tile.columns)) }};
  %% for matmul_index in range(weights | length)
  {% for token in tokens %}var sum{{ matmul_index }}_{{ row_offset }}_{{ token }} = 0.0; {% endfor %}
  %% endfor
  %% endfor
  // The loads are outside the loop's first basic block, where compilers would serialize them to save registers.
  var first_chunk = lane_index;
  {{ load_chunks(accumulator_group, "var") }}
  {{ accumulator_group.prefetch }}
  %% if prologue and loop.length == 1
  {{ prologue }}
  workgroupBarrier();
  %% endif
  loop {
    %% for unroll_index in unroll_indices
    %% for weight in weights
    %% set matmul_index = loop.index0
    %% for row_offset in rows
    let block{{ matmul_index }}_{{ row_offset }}_{{ unroll_index }} = {{ weight.unpack_function }}(w{{ matmul_index }}_{{ row_offset }}_{{ unroll_index }});
    %% endfor
    %% endfor
    %% set part_count = accumulator_group.weight_group.chunk_size // problem.x.chunk_size
    %% for part in range(part_count)
    %% for token in tokens
    %% set x = "x" ~ token ~ "_" ~ unroll_index ~ "_" ~ part
    %% if not is_x_prefetched
    let {{ x }} = {{ read_x }}(x_row{{ token }}, {% if part_count > 1 %}({{ chunk_index(accumulator_group, unroll_index) }}) * {{ part_count }}u + {{ part }}u{% else %}{{ chunk_index(accumulator_group, unroll_index) }}{% endif %});
    %% endif
    %% for weight in weights
    %% set matmul_index = loop.index0
    %% for row_offset in rows
    %% set suffix, sum = matmul_index ~ "_" ~ row_offset ~ "_" ~ unroll_index, "sum" ~ matmul_index ~ "_" ~ row_offset ~ "_" ~ token
    %% if problem.has_int8_activations
    %% set updated_sum = accumulate_block_dot(sum, weight.quant_format, "block" ~ suffix, x)
    %% else
    %% set updated_sum = "add_dot8(" ~ sum ~ ", " ~ (dequantize_vec8(weight.quant_format, "block" ~ suffix, part) if weight.quant_format else "block" ~ suffix) ~ ", " ~ problem.x.emit_unpack(x) ~ ")"
    %% endif
    {{ sum }} = {% if is_past_end(accumulator_group, unroll_index) %}select({{ sum }}, {{ updated_sum }}, first_chunk + {{ unroll_index * config.lanes }}u < {{ accumulator_group.chunk_count }}u){% else %}{{ updated_sum }}{% endif %};
    %% endfor
    %% endfor
    %% endfor
    %% endfor
    %% endfor
    first_chunk += {{ stride }}u;
    if (first_chunk >= {{ accumulator_group.chunk_count }}u) { break; }
    {{ load_chunks(accumulator_group, "") }}
  }
  %% set sums = []
  %% for matmul_index in range(weights | length)
  %% for token in tokens
  %% for row_offset in rows
  %% set _ = sums.append(("sum" ~ matmul_index ~ "_" ~ row_offset ~ "_" ~ token, accumulator_group.accumulator_offsets[matmul_index] + token * tile.columns + row_offset * reduction_group_count))
  {{ all_reduce(sums[-1][0], config.shuffle_width) }}
  %% endfor
  %% endfor
  %% endfor
  if (lane_index % {{ config.shuffle_width }}u == 0u) {
    let pool_index = lane_index / {{ config.shuffle_width }}u * {{ tile.rows * tile.columns }}u + reduction_group;
    %% for name, offset in sums
    tile[pool_index + {{ offset }}u] = {{ name }};
    %% endfor
  }
  {{ accumulator_group.epilogue }}
{{ end_accumulator_group(loop) }}
%% endfor
