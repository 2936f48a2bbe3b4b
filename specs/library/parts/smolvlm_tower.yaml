# The tower of SmolVLM and Idefics3: SigLIP on each tile. A token is a projection of its patches' concatenation.
spec: 1
include: [siglip]

params:
  processor:
    hf: preprocessor.image_processor_type
    default: Idefics3ImageProcessor
    one_of: [Idefics3ImageProcessor, Idefics3ImageProcessorFast, SmolVLMImageProcessor, SmolVLMImageProcessorFast]
  merge_size:   {gguf: clip.vision.projector.scale_factor, hf: scale_factor, default: 2}
  resample:     {hf: preprocessor.resample, default: 1}
  longest_edge: {gguf: clip.vision.preproc_image_size, hf: preprocessor.size.longest_edge, default: 4 * image_size}
  splits_image: {hf: preprocessor.do_image_splitting, default: true}
  stated_tile_size: {hf: preprocessor.max_image_size.longest_edge, default: image_size}
  tile_size: image_size if stated_tile_size == image_size else refuse('max_image_size must equal the image_size of vision_config')
  resize_policy: "'tiles'"
  image_marker:  "'<image>'"
  image_token:   "'<image>'"
  tile_prefix:   "'<fake_token_around_image><row_{row}_col_{column}>'"
  tile_row_suffix: '"\n"'
  tiles_suffix:  '"\n"'
  image_prefix:  "'<fake_token_around_image><global-img>'"
  image_suffix:  "'<fake_token_around_image>'"

weights:
  projection:
    {shape: [width, merge_size ** 2 * tower_width], gguf: mm.model.fc.weight, hf: connector.modality_projection.proj.weight}

graph:
  image_embeddings: linear(join_heads(group_by_token(encoded_patches)), projection)
