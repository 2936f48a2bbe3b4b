# Shared by image classifiers: the preprocessing of preprocessor_config.json, and logits to probabilities.
spec: 1
import: [nn]
include: [pixel_normalization]

params:
  labels:  {hf: [id2label.length, num_labels], default: 2}
  problem: {hf: problem_type, default: null}

blocks:
  label_probabilities(logits): sigmoid(logits) if problem == 'multi_label_classification' or labels == 1 else softmax(logits)
