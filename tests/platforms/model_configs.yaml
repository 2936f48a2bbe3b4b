# A full-size model with few layers for each bundled spec or vision tower that the benchmarks have no checkpoint of.
# `config` is its config.json. `tensors` gives, by name pattern, the shapes that the spec leaves open or optional.
bert_reranker:
  config: {num_hidden_layers: 2, hidden_size: 384, intermediate_size: 1536, num_attention_heads: 12, vocab_size: 30522,
           max_position_embeddings: 512}

deepseek3:
  config: {num_hidden_layers: 2, hidden_size: 2048, intermediate_size: 10240, num_attention_heads: 20,
           vocab_size: 154880, q_lora_rank: 768, kv_lora_rank: 512, qk_rope_head_dim: 64, qk_nope_head_dim: 192,
           v_head_dim: 256, n_routed_experts: 64, n_shared_experts: 1, num_experts_per_tok: 4, moe_intermediate_size: 1536}

gemma2:
  config: {num_hidden_layers: 2, attn_logit_softcapping: 50.0, final_logit_softcapping: 30.0}

gemma3:
  config: {num_hidden_layers: 1, hidden_size: 2560, intermediate_size: 10240, sliding_window: 1024,
           embeddings.patch_embedding.weight.shape: [1152, 3, 14, 14],
           vision_config: {num_hidden_layers: 2, hidden_size: 1152, num_attention_heads: 16, image_size: 896, patch_size: 14}}
  tensors:
    "*.fc1.weight": [4304, 1152]
    "*.fc1.bias": [4304]
    "*.fc2.weight": [1152, 4304]
    "*.fc2.bias": [1152]

gemma4:
  config: {num_hidden_layers: 1, layer_types: [sliding_attention], hidden_size: 2560, hidden_size_per_layer_input: 0,
           patch_embedder.input_proj.weight.shape: [768, 768], vision_config: {num_hidden_layers: 2, patch_size: 16}}
  tensors:
    "*.position_embedding_table": [2, 10240, 768]
    encoder.*.self_attn.[qk]_norm.weight: [64]
    encoder.*.self_attn.*.linear.weight: [768, 768]
    encoder.*.down_proj.linear.weight: [768, 3072]
    encoder.*.linear.weight: [3072, 768]
    layers.*.[qk]_norm.weight: [256]
    layers.*.q_proj.weight: [2048, 2560]
    layers.*.[kv]_proj.weight: [512, 2560]
    layers.*.o_proj.weight: [2560, 2048]
    layers.*.down_proj.weight: [2560, 10240]
    layers.*.mlp.*.weight: [10240, 2560]

gpt2:
  config: {n_layer: 2, n_embd: 768, n_head: 12, n_positions: 1024, vocab_size: 50257}

lfm2:
  config: &lfm2 {num_hidden_layers: 2, hidden_size: 2048, num_attention_heads: 32, vocab_size: 65536, conv_L_cache: 3}
  tensors: &lfm2_tensors
    layers.0.conv.in_proj.weight: [6144, 2048]
    "*.[kv]_proj.weight": [512, 2048]
    "*.feed_forward.w[13].weight": [8192, 2048]
    "*.feed_forward.w2.weight": [2048, 8192]

lfm2moe:
  config: {<<: *lfm2, num_dense_layers: 1, num_experts: 32, num_experts_per_tok: 4, moe_intermediate_size: 1792}
  tensors: *lfm2_tensors

mistral3:
  config: {num_hidden_layers: 2, hidden_size: 3072, intermediate_size: 9216, num_attention_heads: 32,
           num_key_value_heads: 8, head_dim: 128, vocab_size: 131072,
           rope_parameters: {rope_type: yarn, factor: 16.0, original_max_position_embeddings: 16384, llama_4_scaling_beta: 0.1}}

nemotron_h:
  config: &nemotron {hybrid_override_pattern.length: 3, hidden_size: 2688, vocab_size: 131072, head_dim: 128,
                     conv_kernel: 4, n_groups: 8, ssm_state_size: 128, mamba_num_heads: 64, mamba_head_dim: 64}
  tensors: &nemotron_tensors
    layers.0.mixer.in_proj.weight: [10304, 2688]
    layers.1.mixer.q_proj.weight: [4096, 2688]
    "*.[kv]_proj.weight": [256, 2688]
    "*.o_proj.weight": [2688, 4096]
    "*.mixer.up_proj.weight": [12544, 2688]
    "*.mixer.down_proj.weight": [2688, 12544]

nemotron_h_moe:
  config: {<<: *nemotron, n_routed_experts: 128, num_experts_per_tok: 6, moe_intermediate_size: 1856,
           moe_shared_expert_intermediate_size: 3712}
  tensors: *nemotron_tensors

nomic_bert:
  config: {n_layer: 2, n_embd: 768, n_inner: 3072, n_head: 12, vocab_size: 30528}

qwen2:
  config: {num_hidden_layers: 2, hidden_size: 3584, intermediate_size: 18944, num_attention_heads: 28,
           num_key_value_heads: 4, vocab_size: 152064}

qwen3_embedding:
  config: {num_hidden_layers: 2, hidden_size: 1024, intermediate_size: 3072, num_attention_heads: 16,
           num_key_value_heads: 8, head_dim: 128, vocab_size: 151669, sentence_transformers.pooling: lasttoken}

qwen35:
  config: &qwen35 {num_hidden_layers: 2, full_attention_interval: 2, hidden_size: 2560, intermediate_size: 9216,
                   num_attention_heads: 16, num_key_value_heads: 4, head_dim: 256, vocab_size: 248320,
                   linear_conv_kernel_dim: 4, linear_num_key_heads: 16, linear_key_head_dim: 128,
                   linear_num_value_heads: 32, linear_value_head_dim: 128}

qwen3vl:
  config: &qwen3vl {num_hidden_layers: 2, hidden_size: 2048, intermediate_size: 6144, num_attention_heads: 16,
                    num_key_value_heads: 8, head_dim: 128, vocab_size: 151936,
                    patch_embed.proj.weight.shape: [1024, 3, 2, 16, 16],
                    vision_config: {depth: 2, hidden_size: 1024, num_heads: 16, patch_size: 16, deepstack_visual_indexes: [0]}}
  tensors: &qwen3vl_tensors
    patch_embed.proj.weight: [1024, 3, 2, 16, 16]
    blocks.*.linear_fc1.weight: [4096, 1024]
    blocks.*.linear_fc1.bias: [4096]
    blocks.*.linear_fc2.weight: [1024, 4096]
    blocks.*.linear_fc2.bias: [1024]

qwen3vlmoe:
  config: {<<: *qwen3vl, num_experts: 128, num_experts_per_tok: 8, moe_intermediate_size: 768}
  tensors: *qwen3vl_tensors

qwen4:
  config: &qwen4 {<<: *qwen35, partial_rotary_factor: 0.25, hc_count: 4, hc_lowrank: 256, indexer_n_heads: 4,
                  indexer_head_dim: 128, indexer_budget: 2048, indexer_compress_ratio: 4}

qwen4moe:
  config: {<<: *qwen4, num_experts: 256, num_experts_per_tok: 8, moe_intermediate_size: 512,
           shared_expert_intermediate_size: 512}

smolvlm:
  config: {num_hidden_layers: 2, hidden_size: 576, intermediate_size: 1536, num_attention_heads: 9,
           num_key_value_heads: 3, vocab_size: 49280, scale_factor: 4,
           embeddings.patch_embedding.weight.shape: [768, 3, 16, 16],
           vision_config: {num_hidden_layers: 2, hidden_size: 768, num_attention_heads: 12, image_size: 512, patch_size: 16}}
  tensors:
    "*.fc1.weight": [3072, 768]
    "*.fc1.bias": [3072]
    "*.fc2.weight": [768, 3072]
    "*.fc2.bias": [768]

t5:
  config: {num_layers: 2, d_model: 768, d_ff: 2048, num_heads: 12, d_kv: 64, vocab_size: 32128,
           feed_forward_proj: gated-gelu}

whisper:
  config: {encoder_layers: 2, decoder_layers: 2, d_model: 1280, encoder_attention_heads: 20, decoder_attention_heads: 20,
           encoder_ffn_dim: 5120, decoder_ffn_dim: 5120, num_mel_bins: 128, vocab_size: 51866, max_source_positions: 1500,
           max_target_positions: 448, eos_token_id: 50257, decoder_start_token_id: 50258}
