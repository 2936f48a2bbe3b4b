# Gemma 3's tower: SigLIP on the whole image. A token is a projection of its patches' mean.
spec: 1
include: [siglip]

params:
  processor:
    hf: preprocessor.image_processor_type
    default: Gemma3ImageProcessor
    one_of: [Gemma3ImageProcessor, Gemma3ImageProcessorFast]
  pans_and_scans: {hf: preprocessor.do_pan_and_scan, default: false, one_of: [false]}
  tower_width: {gguf: clip.vision.embedding_length,     hf: vision_config.hidden_size, default: 768}
  tower_heads: {gguf: clip.vision.attention.head_count, hf: vision_config.num_attention_heads, default: 12}
  token_count: {hf: mm_tokens_per_image, default: 256}
  merge_size:
    gguf: clip.vision.projector.scale_factor
    default: 4 if format == 'gguf' else table_side // astype(sqrt(token_count), i32)
  resample: {hf: preprocessor.resample, default: 2}
  resize_policy: "'square'"
  image_marker:  "'<start_of_image>'"
  image_token:   "'<image_soft_token>'"
  image_prefix:  '"\n\n<start_of_image>"'
  image_suffix:  '"<end_of_image>\n\n"'

weights:
  pooled_norm: {shape: row, gguf: mm.soft_emb_norm.weight, hf: multi_modal_projector.mm_soft_emb_norm.weight}
  projection:  {shape: [tower_width, width], gguf: mm.input_projection.weight, hf: multi_modal_projector.mm_input_projection_weight}

graph:
  pooled: mean(group_by_token(encoded_patches), axis=1)
  image_embeddings: rms_norm(pooled, pooled_norm if format == 'gguf' else 1 + pooled_norm, tower_eps) @ projection
