%% from "codegen/stage_emitter.wgsl" import begin_accumulator_group, end_accumulator_group, clamp_index
%% from "codegen/dequantization.wgsl" import get_offset_factors, accumulate_block_dot
%% set rows, tokens, unroll_indices = range(config.rows), range(config.tokens), range(config.unroll)
%% set chunk_count, reduction_group_count = accumulator_groups[0].chunk_count, config.threads // config.lanes
%% set slot_count = config.tokens * config.chunks_per_step

%% macro zero_past_end(floats)
{{- "select(vec4(0.0), " ~ floats ~ ", first_chunk + x_chunk < " ~ chunk_count ~ "u)" if chunk_count % config.chunks_per_step else floats -}}
%% endmacro

%% macro load_chunks(accumulator_group, keyword)
%% for slot_offset in range(0, slot_count, config.threads)
{{ keyword }} x_next{{ slot_offset }} = {{ read_x }}(x_start{{ slot_offset }}.x, x_start{{ slot_offset }}.y + {{ clamp_index("first_chunk + x_chunk", chunk_count, config.chunks_per_step) }});
%% endfor
%% for unroll_index in unroll_indices
%% for reader in accumulator_group.readers
%% set matmul_index = loop.index0
%% for row_offset in rows
{{ keyword }} w{{ matmul_index }}_{{ row_offset }}_{{ unroll_index }} = {{ reader }}(w_row{{ row_offset }}, {{ clamp_index("first_chunk + lane_index + " ~ unroll_index * config.lanes ~ "u", chunk_count, config.chunks_per_step) }});
%% endfor
%% endfor
%% endfor
%% endmacro

%% macro unpack_weights(weights, keyword)
%% for unroll_index in unroll_indices
%% for weight in weights
%% set matmul_index = loop.index0
%% for row_offset in rows
{{ keyword }} block{{ matmul_index }}_{{ row_offset }}_{{ unroll_index }} = {{ "Block()" if keyword == "var" else weight.emit_unpack("w" ~ matmul_index ~ "_" ~ row_offset ~ "_" ~ unroll_index) }};
%% endfor
%% endfor
%% endfor
%% endmacro

%% macro accumulate_token(weights, token, unroll_index, has_single_format)
{
  %% set element_pattern = "x_panel[panel_index][" ~ token ~ "][%d][lane_index + " ~ unroll_index * config.lanes ~ "u]"
  let x = {% if problem.has_int8_activations %}ActivationBlock({{ element_pattern % 0 }}, {{ element_pattern % 1 }}, bitcast<vec4<f32>>({{ element_pattern % 2 }})){% else %}mat2x4({{ element_pattern % 0 }}, {{ element_pattern % 1 }}){% endif %};
  %% for weight in weights
  %% set matmul_index = loop.index0
  %% for row_offset in rows
  %% set sum, block = "sum" ~ matmul_index ~ "_" ~ row_offset ~ "_" ~ token, "block" ~ matmul_index ~ "_" ~ row_offset ~ "_" ~ unroll_index
  %% if problem.has_int8_activations
  {{ sum }} = {{ accumulate_block_dot(sum, weight.quant_format, block, "x", "x.scales.yw" if has_single_format else none) }};
  %% else
  {{ sum }} = add_dot8({{ sum }}, {{ block }}, x);
  %% endif
  %% endfor
  %% endfor
}
%% endmacro

let reduction_group = tid / {{ broadcast_lanes * config.adjacent_lanes }}u % {{ reduction_group_count // broadcast_lanes }}u * {{ broadcast_lanes }}u + tid % {{ broadcast_lanes }}u;
let lane_index = tid / {{ config.adjacent_lanes * reduction_group_count }}u * {{ config.adjacent_lanes }}u + tid / {{ broadcast_lanes }}u % {{ config.adjacent_lanes }}u;
let x_chunk = tid % {{ config.chunks_per_step }}u;
%% for slot_offset in range(0, slot_count, config.threads)
let x_start{{ slot_offset }} = {{ addressing.emit_x_start("(tid + " ~ slot_offset ~ "u) / " ~ config.chunks_per_step ~ "u % " ~ config.tokens ~ "u") }};
%% endfor
%% for accumulator_group in accumulator_groups
%% set tile, weights = accumulator_group.main_loop.tile, accumulator_group.weight_group.weights
%% set sums, has_single_format = [], weights | map(attribute="format") | unique | list | length == 1
{{ begin_accumulator_group(accumulator_group, loop) }}
  %% for row_offset in rows
  let w_row{{ row_offset }} = {{ addressing.emit_weight_row(accumulator_group.weight_group, clamp_index("col0 + reduction_group + " ~ row_offset * reduction_group_count ~ "u", tile.total_columns, tile.columns)) }};
  %% for matmul_index in range(weights | length)
  %% set _ = sums.append(("sum" ~ matmul_index ~ "_" ~ row_offset ~ "_", accumulator_group.accumulator_offsets[matmul_index] + row_offset * reduction_group_count))
  {% for token in tokens %}var {{ sums[-1][0] }}{{ token }} = 0.0; {% endfor %}
  %% endfor
  %% endfor
  var first_chunk = loop_start;
  {{ load_chunks(accumulator_group, "var") }}
  {{ accumulator_group.prefetch }}
  %% if is_dequantization_eager
  {{ unpack_weights(weights, "var") }}
  %% endif
  loop {
    // Double buffering: steps alternate between two panels, so that each needs only one barrier.
    let panel_index = first_chunk / {{ config.chunks_per_step }}u % 2u;
    %% for slot_offset in range(0, slot_count, config.threads)
    {% if slot_count - slot_offset < config.threads %}if (tid < {{ slot_count - slot_offset }}u) {% endif %}{
      let row = (tid + {{ slot_offset }}u) / {{ config.chunks_per_step }}u;
      let x = {{ problem.x.emit_unpack("x_next" ~ slot_offset) }};
      %% if problem.has_int8_activations
      x_panel[panel_index][row][0][x_chunk] = x.low;
      x_panel[panel_index][row][1][x_chunk] = x.high;
      let factors = {{ get_offset_factors(weights[0].quant_format, "x") if has_single_format else "x.scales.yw" }};
      x_panel[panel_index][row][2][x_chunk] = bitcast<vec4<u32>>({{ zero_past_end("vec4(x.scales.x, factors.x, x.scales.z, factors.y)") }});
      %% else
      %% for half in range(2)
      x_panel[panel_index][row][{{ half }}][x_chunk] = {{ zero_past_end("x[" ~ half ~ "]") }};
      %% endfor
      %% endif
    }
    %% endfor
    %% if is_dequantization_eager
    // Always true. Without the branch, compilers unpack after the next loads start, which then need additional
    // registers.
    if (id.z == 0u) {
      {{ unpack_weights(weights, "") }}
    }
    %% else
    {{ unpack_weights(weights, "let") }}
    %% endif
    // The next step's loads overlap with this step's computation. Without the branch, compilers delay them.
    first_chunk += {{ config.chunks_per_step }}u;
    if (first_chunk < {{ chunk_count }}u) {
      {{ load_chunks(accumulator_group, "") }}
    }
    workgroupBarrier();
    %% for unroll_index in unroll_indices
    %% for token_batch in tokens | batch(addressing.row_granularity)
    {% if not loop.first %}if (valid_row_count > {{ token_batch[0] }}u) {% endif %}{
      %% for token in token_batch
      {{ accumulate_token(weights, token, unroll_index, has_single_format) }}
      %% endfor
    }
    %% endfor
    %% endfor
    if (first_chunk >= {{ chunk_count }}u) { break; }
  }
  // Reduce-scatter: in each round, a lane sends half of its sums and accumulates the other half.
  %% for round_index in range(shuffle_rounds)
  %% set distance = 2 ** round_index
  {
    let is_upper_lane = (lane_index & {{ distance }}u) != 0u;
    %% for name, _ in sums
    %% for token in tokens[::2 * distance]
    %% set low, high = name ~ token, name ~ (token + distance)
    {{ low }} = select({{ low }}, {{ high }}, is_upper_lane) + subgroupShuffleXor(select({{ high }}, {{ low }}, is_upper_lane), {{ broadcast_lanes * distance }}u);
    %% endfor
    %% endfor
  }
  %% endfor
  let pool_index = (lane_index / {{ config.shuffle_width }}u * {{ config.tokens }}u + lane_index % {{ config.shuffle_width }}u) * {{ tile.columns }}u + reduction_group;
  %% for name, offset in sums
  %% for token in tokens[::config.shuffle_width]
  tile[pool_index + {{ offset + token * tile.columns }}u] = {{ name }}{{ token }};
  %% endfor
  %% endfor
  {{ accumulator_group.epilogue }}
{{ end_accumulator_group(loop) }}
%% endfor
