%% from "codegen/stage_emitter.wgsl" import begin_accumulator_group, end_accumulator_group
%% from "codegen/dequantization.wgsl" import dequantize_vec8, accumulate_block_dot
%% set tile_height = config.down * config.rows
%% set step_count = (problem.reduction_length + config.depth - 1) // config.depth

{# Invokes the caller for each chunk that a thread copies, with its index, its tile row, its position in that row and
   the number of remaining chunks. #}
%% macro for_each_chunk(row_count, operand)
%% set chunks_per_step = config.depth // operand.chunk_size
%% for slot_offset in range(0, row_count * chunks_per_step, config.threads)
%% set slot = "(tid + " ~ slot_offset ~ "u)" if row_count * chunks_per_step - slot_offset >= config.threads else "((tid + " ~ slot_offset ~ "u) % " ~ row_count * chunks_per_step ~ "u)"
{{ caller(loop.index0, slot ~ " / " ~ chunks_per_step ~ "u", slot ~ " % " ~ chunks_per_step ~ "u", row_count * chunks_per_step - slot_offset) }}
%% endfor
%% endmacro

%% macro load_chunks(name, keyword, step, row_count, first_row, total_rows, reader, operand, weight_group=none)
%% set chunks_per_step, chunk_count = config.depth // operand.chunk_size, (problem.reduction_length + operand.chunk_size - 1) // operand.chunk_size
%% call(chunk_index, tile_row, step_chunk, remaining_count) for_each_chunk(row_count, operand)
%% set row = "min(" ~ first_row ~ " + " ~ tile_row ~ ", " ~ (total_rows - 1) ~ "u)"
%% set statement = name ~ chunk_index ~ " = " ~ reader ~ "(" ~ (problem.emit_weight_row(weight_group, "first_tile_row", row) if weight_group else row) ~ ", min(" ~ step ~ " * " ~ chunks_per_step ~ "u + " ~ step_chunk ~ ", " ~ (chunk_count - 1) ~ "u));"
{% if remaining_count < config.threads and not keyword %}if (tid < {{ remaining_count }}u) { {{ statement }} }{% else %}{{ keyword }} {{ statement }}{% endif %}
%% endcall
%% endmacro

{# A tile is laid out [layer][row / width][row % width]. #}
%% macro store_chunks(name, shared_tile, width, offset, row_count, operand)
%% set chunks_per_step, chunk_count = config.depth // operand.chunk_size, (problem.reduction_length + operand.chunk_size - 1) // operand.chunk_size
%% call(chunk_index, tile_row, step_chunk, remaining_count) for_each_chunk(row_count, operand)
{% if remaining_count < config.threads %}if (tid < {{ remaining_count }}u) {% endif %}{
  let tile_row = {{ tile_row }} + {{ offset }}u;
  let step_chunk = {{ step_chunk }};
  var unpacked = {{ operand.emit_unpack(name ~ chunk_index) }};
  %% if chunk_count % chunks_per_step
  if (step * {{ chunks_per_step }}u + step_chunk >= {{ chunk_count }}u) { unpacked = mat2x4<f32>(); }
  %% endif
  %% set subscripts = ".rows[tile_row / " ~ width ~ "u][tile_row % " ~ width ~ "u]"
  %% if problem.has_int8_activations
  {{ shared_tile }}[step_chunk]{{ subscripts }} = unpacked;
  %% else
  %% for vec8_index in range(operand.chunk_size // 8)
  let values{{ vec8_index }} = {{ dequantize_vec8(operand.quant_format, "unpacked", vec8_index) if operand.quant_format else "unpacked" }};
  %% for half in range(2)
  {{ shared_tile }}[step_chunk * {{ operand.chunk_size // 4 }}u + {{ 2 * vec8_index + half }}u]{{ subscripts }} = values{{ vec8_index }}[{{ half }}];
  %% endfor
  %% endfor
  %% endif
}
%% endcall
%% endmacro

%% macro load_operands(accumulator_group, keyword, step)
{{ load_chunks("x_next", keyword, step, tile_height, "first_tile_row", problem.row_count, read_x, problem.x) }}
%% for weight in accumulator_group.weight_group.weights
{{ load_chunks("w" ~ loop.index0 ~ "_next", keyword, step, accumulator_group.main_loop.tile.columns, "col0", accumulator_group.weight_group.column_count, accumulator_group.readers[loop.index0], weight, accumulator_group.weight_group) }}
%% endfor
%% endmacro

let first_tile_row = group % row_tile_count * {{ tile_height }}u;
let column_tile = group / row_tile_count;
let slice = tid / {{ config.down * config.across }}u;
let thread_row = tid / {{ config.across }}u % {{ config.down }}u;
let thread_column = tid % {{ config.across }}u;
%% for accumulator_group in accumulator_groups
%% set tile, weights = accumulator_group.main_loop.tile, accumulator_group.weight_group.weights
%% set columns_per_matmul = config.columns // (weights | length)
{{ begin_accumulator_group(accumulator_group, loop) }}
  %% for row_offset in range(config.rows)
  {% for column_offset in range(config.columns) %}var sum{{ row_offset }}_{{ column_offset }} = 0.0; {% endfor %}
  %% endfor
  {{ load_operands(accumulator_group, "var", "0u") }}
  for (var step = loop_start; step < {{ step_count }}u; step++) {
    {{ store_chunks("x_next", "x_tile", config.down, 0, tile_height, problem.x) }}
    %% for weight in weights
    {{ store_chunks("w" ~ loop.index0 ~ "_next", "w_tile", config.across, loop.index0 * tile.columns, tile.columns, weight) }}
    %% endfor
    // The next step's loads overlap with this step's computation. Without the branch, compilers delay them.
    if (step + 1u < {{ step_count }}u) {
      {{ load_operands(accumulator_group, "", "(step + 1u)") }}
    }
    workgroupBarrier();
    %% set layers_per_slice = layer_count // config.slices
    %% set unroll_factor = layers_per_slice if problem.has_int8_activations and config.rows * config.columns <= 32 else 1 if problem.has_int8_activations else 2
    for (var layer_offset = loop_start; layer_offset < {{ layers_per_slice }}u; layer_offset += {{ unroll_factor }}u) {
    %% for unroll_index in range(unroll_factor)
    {
      let layer = slice * {{ layers_per_slice }}u + layer_offset + {{ unroll_index }}u;
      %% for column_offset in range(config.columns)
      let w{{ column_offset }} = w_tile[layer].rows[{{ column_offset }}][thread_column];
      %% endfor
      %% for row_offset in range(config.rows)
      let x{{ row_offset }} = x_tile[layer].rows[{{ row_offset }}][thread_row];
      %% for column_offset in range(config.columns)
      %% set sum = "sum" ~ row_offset ~ "_" ~ column_offset
      %% if problem.has_int8_activations
      {{ sum }} = {{ accumulate_block_dot(sum, weights[column_offset // columns_per_matmul].quant_format, "w" ~ column_offset, "x" ~ row_offset) }};
      %% else
      {{ sum }} = add_dot4({{ sum }}, w{{ column_offset }}, x{{ row_offset }});
      %% endif
      %% endfor
      %% endfor
    }
    %% endfor
    }
    workgroupBarrier();
  }
  for (var subtile = loop_start; subtile < {{ config.rows }}u && first_tile_row + subtile * {{ config.down }}u < {{ problem.row_count }}u; subtile++) {
    let row0 = first_tile_row + subtile * {{ config.down }}u;
    let pool_index = (slice * {{ config.down }}u + thread_row) * {{ tile.columns }}u + thread_column;
    %% for row_offset in range(config.rows)
    if (subtile == {{ row_offset }}u) {
      %% for column_offset in range(config.columns)
      tile[pool_index + {{ accumulator_group.accumulator_offsets[column_offset // columns_per_matmul] + column_offset % columns_per_matmul * config.across }}u] = sum{{ row_offset }}_{{ column_offset }};
      %% endfor
    }
    %% endfor
    {{ accumulator_group.epilogue }}
    workgroupBarrier();
  }
{{ end_accumulator_group(loop) }}
%% endfor
