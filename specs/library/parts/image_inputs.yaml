# The inputs through which a language model reads its vision tower's output. They are null in a step without images.
spec: 1

inputs:
  is_image: bool[T]
  image_embeddings: f32[T, width]

blocks:
  embed_images(x): x if is_image is null else where(is_image[:, None], image_embeddings, x)
