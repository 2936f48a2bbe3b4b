# The weights of a Llama-style transformer, under their usual names. Only the layers' weights that a spec reads must exist.
spec: 1
import: [nn]

weights:
  embedding:  {shape: [vocab, width],    gguf: token_embd.weight,        hf: embed_tokens.weight}
  attn_norm:  {shape: [width],           gguf: blk.*.attn_norm.weight,   hf: layers.*.input_layernorm.weight}
  wq:         {shape: [q_width, width],  gguf: blk.*.attn_q.weight,      hf: layers.*.self_attn.q_proj.weight}
  wk:         {shape: [kv_width, width], gguf: blk.*.attn_k.weight,      hf: layers.*.self_attn.k_proj.weight}
  wv:         {shape: [kv_width, width], gguf: blk.*.attn_v.weight,      hf: layers.*.self_attn.v_proj.weight}
  wo:         {shape: [width, q_width],  gguf: blk.*.attn_output.weight, hf: layers.*.self_attn.o_proj.weight}
  bq:         {shape: [q_width],         gguf: blk.*.attn_q.bias,        hf: layers.*.self_attn.q_proj.bias, default: null, required: attn_bias}
  bk:         {shape: [kv_width],        gguf: blk.*.attn_k.bias,        hf: layers.*.self_attn.k_proj.bias, default: null, required: attn_bias}
  bv:         {shape: [kv_width],        gguf: blk.*.attn_v.bias,        hf: layers.*.self_attn.v_proj.bias, default: null, required: attn_bias}
  bo:         {shape: [width],           gguf: blk.*.attn_output.bias,   hf: layers.*.self_attn.o_proj.bias, default: null, required: attn_bias}
  q_norm:     {shape: [head_dim],        gguf: blk.*.attn_q_norm.weight, hf: layers.*.self_attn.q_norm.weight}
  k_norm:     {shape: [head_dim],        gguf: blk.*.attn_k_norm.weight, hf: layers.*.self_attn.k_norm.weight}
  ffn_norm:   {shape: [width],           gguf: blk.*.ffn_norm.weight,    hf: layers.*.post_attention_layernorm.weight}
  w_gate:     {shape: [ffn, width],      gguf: blk.*.ffn_gate.weight,    hf: layers.*.mlp.gate_proj.weight}
  w_up:       {shape: [ffn, width],      gguf: blk.*.ffn_up.weight,      hf: layers.*.mlp.up_proj.weight}
  w_down:     {shape: [width, ffn],      gguf: blk.*.ffn_down.weight,    hf: layers.*.mlp.down_proj.weight}
  final_norm: {shape: [width],           gguf: output_norm.weight,       hf: norm.weight}

params:
  attn_bias: {hf: attention_bias, default: false}

blocks:
  gated_mlp(x, gate_weight, up_weight, down_weight, activate=silu):
    gate: activate(linear(x, gate_weight))
    up: linear(x, up_weight)
    return: linear(gate * up, down_weight)

  feed_forward(x, i): gated_mlp(x, w_gate[i], w_up[i], w_down[i])
