"""Text encoders, ViT and ResNet against transformers: real models on real inputs, and small variations."""

import json
from pathlib import Path

import matplotlib.cbook
import numpy as np
import pytest
import torch
import transformers
from PIL import Image

import gpuplan
from benchmarks.convert import convert_to_gguf
from specs.binding.encoder_validation import is_batch_invariant
from tests.oracle.model_configs import make_config
from tests.oracle.random_models import search_llama_cpp_log

MINILM = "sentence-transformers/all-MiniLM-L6-v2"
CROSS_ENCODER = "cross-encoder/ms-marco-MiniLM-L6-v2"
PROSE = (Path(__file__).parent / "prose.txt").read_text(encoding="utf-8")


def assert_matches_tensor(actual, expected, tolerance=1e-4):
    expected = expected.detach().numpy()
    assert actual.shape == expected.shape
    assert np.abs(actual - expected).max() <= tolerance * np.abs(expected).max()


def test_minilm_matches_transformers(calibrated_device):
    texts = ["Café au lait, 東京 😀", PROSE, "", "The ferry left.", "a", PROSE[:90]]
    model = gpuplan.load(MINILM, device=calibrated_device)
    with pytest.raises(gpuplan.UserError, match=r"text 2 has \d+ tokens, which exceeds max_length 256"):
        model.embed(texts)
    tokenizer = transformers.AutoTokenizer.from_pretrained(MINILM)
    batch = tokenizer(texts, padding=True, truncation=True, max_length=256, return_tensors="pt")
    hidden, mask = transformers.AutoModel.from_pretrained(MINILM)(**batch)[0], batch["attention_mask"][..., None]
    assert_matches_tensor(
        model.embed(texts, truncate=True), torch.nn.functional.normalize((hidden * mask).sum(1) / mask.sum(1))
    )


def test_cross_encoder_and_its_gguf_match_transformers(calibrated_device, tmp_path):
    query, documents = "When did the ferry leave?", ["The ferry left at noon.", "Café au lait, 東京 😀", "", "Trains"]
    tokenizer = transformers.AutoTokenizer.from_pretrained(CROSS_ENCODER)
    batch = tokenizer([query] * len(documents), documents, padding=True, return_tensors="pt")
    expected = transformers.AutoModelForSequenceClassification.from_pretrained(CROSS_ENCODER)(**batch).logits[:, 0]
    model = gpuplan.load(CROSS_ENCODER, device=calibrated_device)
    assert_matches_tensor(model.rerank(query, documents), expected)
    assert is_batch_invariant(model.spec, model.checkpoint, "scores")
    convert_to_gguf(CROSS_ENCODER, tmp_path / "model.gguf", f32=True)
    assert_matches_tensor(gpuplan.load(tmp_path / "model.gguf", device="numpy").rerank(query, documents), expected)


def compute_llama_cpp_embeddings(gguf_path, texts):
    f32_options = ["-dev", "none", "-t", "1", "-fa", "off", "-ctk", "f32", "-ctv", "f32", "-c", "256", "-fit", "off"]
    command = ["llama-embedding", "-m", gguf_path, "-p", "\n".join(texts), "--embd-output-format", "array"]
    return torch.tensor(json.loads(search_llama_cpp_log([*command, *f32_options], rb"\[\[[-\d.,\[\]\s]+\]\]")[0]))


@pytest.mark.parametrize(
    ("model_type", "pooling", "llama_cpp_tolerance"),
    # llama.cpp approximates BERT's GELU with tanh, in a table of f16 values.
    [("bert", "cls", 2e-3), ("nomic_bert", "mean", 1e-4), ("qwen3", "lasttoken", 1e-4)],
)
def test_embedding_model_and_its_gguf_match_transformers_and_llama_cpp(
    device, tmp_path, model_type, pooling, llama_cpp_tolerance
):
    tokenizer = transformers.AutoTokenizer.from_pretrained(MINILM)
    tokenizer.save_pretrained(tmp_path)
    head_sizes = {"head_dim": 32} if model_type == "qwen3" else {"num_key_value_heads": 4}
    token_ids = {"bos_token_id": tokenizer.cls_token_id, "eos_token_id": None, "pad_token_id": 0}
    config = make_config(model_type, vocab_size=len(tokenizer), **token_ids, **head_sizes)
    reference_model = save_model_with_random_weights(transformers.AutoModel.from_config(config), tmp_path)
    write_pooling_config(tmp_path, {"pooling_mode": pooling}, "Normalize")
    texts = ["The ferry left at noon, as it does on every weekday.", "Trains", "Café au lait"]
    states = [reference_model(torch.tensor([tokenizer(text).input_ids]))[0][0] for text in texts]
    pooled = [{"cls": hidden[0], "mean": hidden.mean(0), "lasttoken": hidden[-1]}[pooling] for hidden in states]
    expected = torch.nn.functional.normalize(torch.stack(pooled))
    assert_matches_tensor(gpuplan.load(tmp_path, device=device).embed(texts), expected)
    convert_to_gguf(tmp_path, gguf_path := tmp_path / "model.gguf", f32=True)
    actual = gpuplan.load(gguf_path, device="numpy").embed(texts)
    assert_matches_tensor(actual, expected)
    assert_matches_tensor(actual, compute_llama_cpp_embeddings(gguf_path, texts), llama_cpp_tolerance)


@pytest.mark.parametrize(
    ("repo_id", "processor_class_name"),
    [("google/vit-base-patch16-224", "ViTImageProcessorPil"), ("microsoft/resnet-50", "ConvNextImageProcessorPil")],
)
def test_image_classifier_matches_transformers(calibrated_device, monkeypatch, repo_id, processor_class_name):
    path = matplotlib.cbook.get_sample_data("grace_hopper.jpg", asfileobj=False)
    reference_model = transformers.AutoModelForImageClassification.from_pretrained(repo_id)
    model_inputs = getattr(transformers, processor_class_name).from_pretrained(repo_id)(
        Image.open(path), return_tensors="pt"
    )
    logits = reference_model(**model_inputs).logits
    model = gpuplan.load(repo_id, device=calibrated_device)
    outputs = model(pixels=(pixels := model.classifier.preprocess_image(path)[None]))
    assert_matches_tensor(outputs["logits"], logits)

    def replay_outputs(inputs):  # a second run takes a software device half a minute
        np.testing.assert_array_equal(inputs["pixels"], pixels, strict=True)
        return outputs

    monkeypatch.setattr(model.classifier, "_run_model", replay_outputs)
    (labels,), top_classes = model.classify(path), logits[0].softmax(0).topk(5)
    assert [label.name for label in labels] == [
        reference_model.config.id2label[index] for index in top_classes.indices.tolist()
    ]
    assert_matches_tensor(np.array([label.probability for label in labels]), top_classes.values)


def write_pooling_config(directory, pooling_config, *later_modules):
    modules = [{"type": name, "path": name} for name in ("Transformer", "Pooling", *later_modules)]
    (directory / "modules.json").write_text(json.dumps(modules))
    (directory / "Pooling").mkdir()
    (directory / "Pooling/config.json").write_text(json.dumps(pooling_config))


def save_model_with_random_weights(reference_model, directory):
    torch.manual_seed(0)
    for name, tensor in reference_model.eval().state_dict().items():
        if tensor.is_floating_point():
            tensor.copy_(torch.rand_like(tensor) + (0.5 if "running_var" in name else -0.5))
    reference_model.save_pretrained(directory)
    return reference_model


@pytest.mark.parametrize(
    "config_overrides", [{"layer_type": "basic"}, {"downsample_in_bottleneck": True, "downsample_in_first_stage": True}]
)
def test_resnet_variants_match_transformers(tmp_path, config_overrides):
    config = transformers.ResNetConfig(
        embedding_size=8, hidden_sizes=[8, 16], depths=[2, 2], num_labels=3, **config_overrides
    )
    reference_model = save_model_with_random_weights(transformers.ResNetForImageClassification(config), tmp_path)
    processor = transformers.ConvNextImageProcessorPil(size={"shortest_edge": 37})
    processor.save_pretrained(tmp_path)
    model = gpuplan.load(tmp_path, device="numpy")
    for shape in ((53, 101, 3), (97, 20, 3)):
        image = Image.fromarray(np.random.default_rng(0).integers(0, 256, shape, np.uint8))
        logits = model(pixels=model.classifier.preprocess_image(image)[None])["logits"]
        assert_matches_tensor(logits, reference_model(**processor(image, return_tensors="pt")).logits)


@pytest.mark.parametrize(
    ("pooling_config", "pooling_function"),
    [
        ({"pooling_mode_cls_token": True, "pooling_mode_mean_tokens": False}, lambda hidden: hidden[0]),
        ({"pooling_mode": "max"}, lambda hidden: hidden.amax(0)),
        ({"pooling_mode_mean_sqrt_len_tokens": True}, lambda hidden: hidden.sum(0) / len(hidden) ** 0.5),
    ],
)
def test_pooling_modes_match_transformers(tmp_path, pooling_config, pooling_function):
    config = transformers.BertConfig(vocab_size=9, hidden_size=24, num_hidden_layers=2, intermediate_size=16)
    reference_model = save_model_with_random_weights(transformers.BertForMaskedLM(config), tmp_path).bert
    write_pooling_config(tmp_path, pooling_config)
    tokens, lengths = torch.randint(9, (2, 7)), [7, 3]
    expected = [
        pooling_function(reference_model(row[None, :length])[0][0]) for row, length in zip(tokens, lengths, strict=True)
    ]
    actual = gpuplan.load(tmp_path, device="numpy")(tokens=tokens.numpy(), lengths=lengths)["embeddings"]
    assert_matches_tensor(actual, torch.stack(expected))
