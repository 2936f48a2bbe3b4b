# ResNet: stages of residual layers, each of two convolutions or a bottleneck of three. Batch norms fold into weights.
spec: 1
import: [nn, conv, classifier]

checkpoint:
  hf: {architecture: resnet, prefix: resnet., ignore: ["*.num_batches_tracked"]}

params:
  depths:       {hf: depths}
  widths:       {hf: hidden_sizes}
  stem_width:   {hf: embedding_size}
  layer_type:   {hf: layer_type, default: bottleneck, one_of: [bottleneck, basic]}
  activation:   {hf: hidden_act, default: relu, one_of: [relu]}
  downsample_in_first_stage: {hf: downsample_in_first_stage, default: false}
  downsample_in_bottleneck:  {hf: downsample_in_bottleneck, default: false}
  processor:
    hf: [preprocessor.image_processor_type, preprocessor.feature_extractor_type]
    default: ConvNextImageProcessor
    one_of: [ConvNextImageProcessor, ConvNextImageProcessorFast, ConvNextImageProcessorPil, ConvNextFeatureExtractor]
  image_size:   {hf: [preprocessor.size.shortest_edge, preprocessor.size], default: 224}
  crop_pct:     {hf: preprocessor.crop_pct, default: 0.875}
  resample:     {hf: preprocessor.resample, default: 3}
  resize: image_size / crop_pct if image_size < 384 else [image_size, image_size]

# A length of -1 is taken from the tensor, since these differ between layers.
weights:
  w_stem:         {shape: [stem_width, 3, 7, 7], hf: embedder.embedder.convolution.weight}
  stem_gain:      {shape: [stem_width],    hf: embedder.embedder.normalization.weight}
  stem_bias:      {shape: [stem_width],    hf: embedder.embedder.normalization.bias}
  stem_mean:      {shape: [stem_width],    hf: embedder.embedder.normalization.running_mean}
  stem_variance:  {shape: [stem_width],    hf: embedder.embedder.normalization.running_var}
  w_conv:         {shape: [-1, -1, -1, -1], hf: encoder.stages.*.layers.*.layer.*.convolution.weight}
  conv_gain:      {shape: [-1],            hf: encoder.stages.*.layers.*.layer.*.normalization.weight}
  conv_bias:      {shape: [-1],            hf: encoder.stages.*.layers.*.layer.*.normalization.bias}
  conv_mean:      {shape: [-1],            hf: encoder.stages.*.layers.*.layer.*.normalization.running_mean}
  conv_variance:  {shape: [-1],            hf: encoder.stages.*.layers.*.layer.*.normalization.running_var}
  w_shortcut:        {shape: [-1, -1, 1, 1],  hf: encoder.stages.*.layers.0.shortcut.convolution.weight}
  shortcut_gain:     {shape: [-1],            hf: encoder.stages.*.layers.0.shortcut.normalization.weight}
  shortcut_bias:     {shape: [-1],            hf: encoder.stages.*.layers.0.shortcut.normalization.bias}
  shortcut_mean:     {shape: [-1],            hf: encoder.stages.*.layers.0.shortcut.normalization.running_mean}
  shortcut_variance: {shape: [-1],            hf: encoder.stages.*.layers.0.shortcut.normalization.running_var}
  w_head:         {shape: [labels, "widths[-1]"], hf: classifier.1.weight}
  b_head:         {shape: [labels],        hf: classifier.1.bias}

inputs:
  pixels: f32[B, image_size, image_size, 3]

blocks:
  normed_conv(x, weight, gain, bias, running_mean, variance, stride):
    folded: with_batch_norm(weight, gain, bias, running_mean, variance)
    return: conv2d(x, folded[0], folded[1], stride, padding=weight.shape[2] // 2)

  # Convolution c of layer i of stage s.
  conv(x, s, i, c, stride=1):
    normed_conv(x, w_conv[s][i][c], conv_gain[s][i][c], conv_bias[s][i][c], conv_mean[s][i][c], conv_variance[s][i][c], stride)

  # The state of `repeat` holds the stage index and the image.
  layer(state, i):
    x: state[0]
    s: state[1]
    stride: 2 if i == 0 and (s > 0 or downsample_in_first_stage) else 1
    is_first_strided: layer_type == 'basic' or downsample_in_bottleneck
    first: relu(conv(x, s, i, 0, stride if is_first_strided else 1))
    second: conv(first, s, i, 1, 1 if is_first_strided else stride)
    last: second if layer_type == 'basic' else conv(relu(second), s, i, 2)
    shortcut: x if stride == 1 and x.shape[3] == widths[s]
      else normed_conv(x, w_shortcut[s], shortcut_gain[s], shortcut_bias[s], shortcut_mean[s], shortcut_variance[s], stride)
    return: "[relu(last + shortcut), s]"

  stage(x, s): repeat(layer, depths[s], [x, s])[0]

graph:
  image: normalize_pixels(pixels)
  embedded: relu(normed_conv(image, w_stem, stem_gain, stem_bias, stem_mean, stem_variance, stride=2))
  pooled: max_pool2d(embedded, 3, stride=2, padding=1)
  features: mean(repeat(stage, len(depths), pooled), axis=[1, 2])
  logits: linear(features, w_head, b_head)
  probabilities: label_probabilities(logits)

outputs: [logits, probabilities]
