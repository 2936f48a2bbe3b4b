{# The bindings and the function of the TLB prefetch workgroup. See kernels/runtime/tlb_prefetch.py. #}

%% macro declare_tlb_prefetch(prefetch, first_binding)
%% set bindings = range(first_binding, first_binding + prefetch.binding_count)
%% for binding in bindings
@group(0) @binding({{ binding }}) var<storage, read> next_weight{{ loop.index }}: array<u32>;
%% endfor
var<workgroup> prefetch_sink: atomic<u32>;
// Reads a word from each page of the next kernel's weights, so that their addresses are translated when it starts.
fn prefetch_tlb_entries(page: u32) {
  if (page >= {{ prefetch.page_count }}u) { return; }
  let index = page * {{ prefetch.page_bytes // 4 }}u;
  %% for _ in bindings
  let word{{ loop.index }} = next_weight{{ loop.index }}[min(index, arrayLength(&next_weight{{ loop.index }}) - 1u)];
  %% endfor
  atomicOr(&prefetch_sink, {% for _ in bindings %}{{ " | " if not loop.first }}word{{ loop.index }}{% endfor %});
}
%% endmacro
