{# See radix_sort.py. An item is a value's bits or, for argsort, its sort key; the indices follow all keys in the buffer.
   `counts` has, for each row and digit, one word per tile and then their total. #}

%% macro get_digit(layout, dtype, shift)
fn get_digit(item: u32) -> u32 { return ({{ "item" if layout.is_argsort else "sort_key_" ~ dtype ~ "(bitcast<" ~ dtype ~ ">(item))" }} >> {{ shift }}u) % {{ layout.radix }}u; }
%% endmacro

%% macro locate_tile(layout)
let row = group / {{ layout.tiles_per_row }}u;
let tile = group % {{ layout.tiles_per_row }}u;
let first = row * {{ layout.row_length }}u + tile * {{ layout.tile_size }}u;
let item_count = min({{ layout.tile_size }}u, {{ layout.row_length }}u - tile * {{ layout.tile_size }}u);
%% endmacro

{# Replaces the variable `total` by its sum over the workgroup, and declares `prefix`, its sum over the lower threads. #}
%% macro scan_workgroup(layout, type)
var prefix = {{ type }}();
%% for lane_mask in (1, 2, 4, 8, 16) if lane_mask < layout.lanes
let shuffled{{ lane_mask }} = subgroupShuffleXor(total, {{ lane_mask }}u);
prefix += select({{ type }}(), shuffled{{ lane_mask }}, (tid & {{ lane_mask }}u) != 0u);
total += shuffled{{ lane_mask }};
%% endfor
if (tid % {{ layout.lanes }}u == 0u) { subgroup_totals[tid / {{ layout.lanes }}u] = total; }
workgroupBarrier();
total = {{ type }}();
%% for i in range(layout.subgroup_count)
prefix += select({{ type }}(), total, tid / {{ layout.lanes }}u == {{ i }}u);
total += subgroup_totals[{{ i }}];
%% endfor
%% endmacro

%% macro count_digits(layout, dtype, items, operand_reader)
{{ locate_tile(layout) }}
%% for offset in range(0, layout.radix, layout.threads)
atomicStore(&digit_counts[tid + {{ offset }}u], 0u);
%% endfor
%% for offset in range(0, layout.tile_size, layout.threads)
%% set index = "first + min(tid + " ~ offset ~ "u, item_count - 1u)"
%% if operand_reader
let item{{ loop.index0 }} = {{ "sort_key_" ~ dtype if layout.is_argsort else "bitcast<u32>" }}({{ operand_reader }}({{ index }}));
%% else
let item{{ loop.index0 }} = {{ items }}[{{ index }}];
%% endif
%% endfor
workgroupBarrier();
%% for offset in range(0, layout.tile_size, layout.threads)
if (tid + {{ offset }}u < item_count) {
  atomicAdd(&digit_counts[get_digit(item{{ loop.index0 }})], 1u);
  %% if operand_reader
  {{ items }}[first + tid + {{ offset }}u] = item{{ loop.index0 }};
  %% endif
}
%% endfor
workgroupBarrier();
%% for offset in range(0, layout.radix, layout.threads)
counts[(row * {{ layout.radix }}u + tid + {{ offset }}u) * {{ layout.tiles_per_row + 1 }}u + tile] = atomicLoad(&digit_counts[tid + {{ offset }}u]);
%% endfor
%% endmacro

%% macro scan_counts(layout)
%% set tiles_per_thread = (layout.tiles_per_row + layout.threads - 1) // layout.threads
let first = group * {{ layout.tiles_per_row + 1 }}u;
let start = first + tid * {{ tiles_per_thread }}u;
let end = min(start + {{ tiles_per_thread }}u, first + {{ layout.tiles_per_row }}u);
var total = 0u;
for (var index = start; index < end; index++) { total += counts[index]; }
{{ scan_workgroup(layout, "u32") }}
for (var index = start; index < end; index++) {
  let count = counts[index];
  counts[index] = prefix;
  prefix += count;
}
if (tid == 0u) { counts[first + {{ layout.tiles_per_row }}u] = total; }
%% endmacro

%% macro scatter_functions(layout, stores)

// Returns the word of the ballot that holds this lane's vote.
fn get_votes(vote: bool, subgroup_lane: u32, subgroup_width: u32) -> u32 {
  let ballot = subgroupBallot(vote);
  if (subgroup_width <= 32u) { return ballot.x; }
  let pair = select(ballot.xy, ballot.zw, subgroup_lane >= 64u);
  return select(pair.x, pair.y, subgroup_lane % 64u >= 32u);
}
// Counts `digit` for this group of {{ layout.lanes }} lanes, and returns the number of its earlier items with that digit.
fn rank_digit(digit: u32, first_counter: u32, subgroup_lane: u32, subgroup_width: u32) -> u32 {
  var peers = 0xffffffffu;
  %% for bit in range((layout.radix - 1).bit_length())
  let has_bit{{ bit }} = (digit & {{ 2 ** bit }}u) != 0u;
  peers &= get_votes(has_bit{{ bit }}, subgroup_lane, subgroup_width) ^ select(0xffffffffu, 0u, has_bit{{ bit }});
  %% endfor
  // The subgroup may be wider than the config assumes.
  let lane = subgroup_lane % {{ layout.lanes }}u;
  peers = (peers >> (subgroup_lane % 32u - lane)) & {{ 2 ** layout.lanes - 1 }}u;
  let lower_peer_count = countOneBits(peers & ((1u << lane) - 1u));
  var earlier_count = 0u;
  if (lower_peer_count == 0u) { earlier_count = atomicAdd(&digit_counts[first_counter + digit], countOneBits(peers)); }
  return subgroupShuffle(earlier_count, subgroup_lane - lane + firstTrailingBit(peers)) + lower_peer_count;
}
fn store_word(index: u32, word: u32) {
  {{ stores }}
}
%% endmacro

%% macro scatter_items(layout, dtype, source, is_first, is_last)
%% set items = range(layout.items_per_thread)
%% set digits = range(layout.radix // layout.threads)
{{ locate_tile(layout) }}
let first_counter = tid / {{ layout.lanes }}u * {{ layout.radix }}u;
let first_position = tid / {{ layout.lanes }}u * {{ layout.lanes * layout.items_per_thread }}u + tid % {{ layout.lanes }}u;
// Positions past the end of the row yield an item that sorts last.
%% for i in items
let position{{ i }} = first_position + {{ i * layout.lanes }}u;
let item{{ i }} = select({{ "0xffffffffu" if layout.is_argsort or dtype == "u32" else "0x7fffffffu" }}, {{ source }}[first + min(position{{ i }}, item_count - 1u)], position{{ i }} < item_count);
%% endfor
%% for j in digits
let digit{{ j }} = tid * {{ digits | length }}u + {{ j }}u;
let earlier_tiles_count{{ j }} = counts[(row * {{ layout.radix }}u + digit{{ j }}) * {{ layout.tiles_per_row + 1 }}u + tile];
let all_tiles_count{{ j }} = counts[(row * {{ layout.radix }}u + digit{{ j }}) * {{ layout.tiles_per_row + 1 }}u + {{ layout.tiles_per_row }}u];
%% endfor
%% for offset in range(0, layout.radix * layout.subgroup_count, layout.threads)
atomicStore(&digit_counts[tid + {{ offset }}u], 0u);
%% endfor
workgroupBarrier();
%% for i in items
let rank{{ i }} = rank_digit(get_digit(item{{ i }}), first_counter, subgroup_lane, subgroup_width);
%% endfor
workgroupBarrier();
// Scan over the digits, for their starts in the sorted tile (x) and in the sorted row (y).
var total = vec2(0u);
%% for j in digits
%% for k in range(layout.subgroup_count)
let count{{ j }}_{{ k }} = atomicLoad(&digit_counts[digit{{ j }} + {{ k * layout.radix }}u]);
total.x += count{{ j }}_{{ k }};
%% endfor
total.y += all_tiles_count{{ j }};
%% endfor
{{ scan_workgroup(layout, "vec2<u32>") }}
%% for j in digits
output_offsets[digit{{ j }}] = row * {{ layout.row_length }}u + prefix.y + earlier_tiles_count{{ j }} - prefix.x;
%% for k in range(layout.subgroup_count)
atomicStore(&digit_counts[digit{{ j }} + {{ k * layout.radix }}u], prefix.x);
prefix.x += count{{ j }}_{{ k }};
%% endfor
prefix.y += all_tiles_count{{ j }};
%% endfor
workgroupBarrier();
%% for i in items
let slot{{ i }} = atomicLoad(&digit_counts[first_counter + get_digit(item{{ i }})]) + rank{{ i }};
sorted_words[slot{{ i }}] = item{{ i }};
%% endfor
%% for i in items if layout.is_argsort
let column{{ i }} = {% if is_first %}tile * {{ layout.tile_size }}u + position{{ i }}{% else %}{{ source }}[{{ layout.size }}u + first + min(position{{ i }}, item_count - 1u)]{% endif %};
%% endfor
workgroupBarrier();
%% for i in items
%% set slot = "tid + " ~ i * layout.threads ~ "u"
let sorted_item{{ i }} = sorted_words[{{ slot }}];
let index{{ i }} = output_offsets[get_digit(sorted_item{{ i }})] + {{ slot }};
%% if not (layout.is_argsort and is_last)
if ({{ slot }} < item_count) { store_word(index{{ i }}, sorted_item{{ i }}); }
%% endif
%% endfor
%% if layout.is_argsort
workgroupBarrier();
%% for i in items
sorted_words[slot{{ i }}] = column{{ i }};
%% endfor
workgroupBarrier();
%% for i in items
%% set slot = "tid + " ~ i * layout.threads ~ "u"
if ({{ slot }} < item_count) { store_word({{ 0 if is_last else layout.size }}u + index{{ i }}, sorted_words[{{ slot }}]); }
%% endfor
%% endif
%% endmacro
