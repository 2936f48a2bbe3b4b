"""The encoders in functional PyTorch, which has less Python overhead than the transformers modules."""

from collections.abc import Mapping
from pathlib import Path

import torch
from safetensors.torch import load_file
from torch import Tensor
from torch.nn import functional

from benchmarks.support.encoder_checkpoints import ModelConfig


class TorchEncoder:
    """Each `run_<model_type>` method has the inputs and outputs of the corresponding bundled spec."""

    def __init__(self, directory: Path, config: ModelConfig, device: str) -> None:
        self._config = config
        self._weights: Mapping[str, Tensor] = load_file(directory / "model.safetensors", device)

    def run_bert(self, tokens: Tensor, lengths: Tensor) -> Tensor:
        word_embeddings, position_embeddings, type_embeddings = (
            self._weights[f"embeddings.{name}_embeddings.weight"] for name in ("word", "position", "token_type")
        )
        is_valid_token = torch.arange(tokens.shape[1], device=tokens.device) < lengths[:, None]
        mask = torch.where(is_valid_token, 0.0, -torch.inf)[:, None, None]
        x = functional.embedding(tokens, word_embeddings) + type_embeddings[0] + position_embeddings[: tokens.shape[1]]
        x = self._apply_layer_norm(x, "embeddings.LayerNorm")
        for layer_index in range(self._config["num_hidden_layers"]):
            layer = f"encoder.layer.{layer_index}"
            x = self._apply_layer_norm(
                x + self._apply_attention(x, layer, "self", mask), f"{layer}.attention.output.LayerNorm"
            )
            x = self._apply_layer_norm(x + self._apply_feed_forward(x, layer), f"{layer}.output.LayerNorm")
        return functional.normalize((x * is_valid_token[..., None]).sum(1) / lengths[:, None])

    def run_vit(self, pixels: Tensor) -> tuple[Tensor, Tensor]:
        projection = self._get_weight_and_bias("embeddings.patch_embeddings.projection")
        x = functional.conv2d(_normalize_pixels(pixels), *projection, self._config["patch_size"]).flatten(2).mT
        x = torch.cat([self._weights["embeddings.cls_token"].expand(len(x), -1, -1), x], 1)
        x = x + self._weights["embeddings.position_embeddings"]
        for layer_index in range(self._config["num_hidden_layers"]):
            layer = f"encoder.layer.{layer_index}"
            x = x + self._apply_attention(
                self._apply_layer_norm(x, f"{layer}.layernorm_before"), layer, "attention", None
            )
            x = x + self._apply_feed_forward(self._apply_layer_norm(x, f"{layer}.layernorm_after"), layer)
        logits = self._apply_linear(self._apply_layer_norm(x[:, 0], "layernorm"), "classifier")
        return logits, logits.softmax(-1)

    def run_resnet(self, pixels: Tensor) -> tuple[Tensor, Tensor]:
        x = functional.max_pool2d(self._apply_conv(_normalize_pixels(pixels), "embedder.embedder", 2).relu_(), 3, 2, 1)
        for stage, depth in enumerate(self._config["depths"]):
            for layer_index in range(depth):
                layer, stride = f"encoder.stages.{stage}.layers.{layer_index}", 2 if stage and not layer_index else 1
                y = self._apply_conv(
                    self._apply_conv(x, f"{layer}.layer.0").relu_(), f"{layer}.layer.1", stride
                ).relu_()
                shortcut = x if layer_index else self._apply_conv(x, f"{layer}.shortcut", stride)
                x = (self._apply_conv(y, f"{layer}.layer.2") + shortcut).relu_()
        logits = self._apply_linear(x.mean((2, 3)), "classifier.1")
        return logits, logits.softmax(-1)

    def _get_weight_and_bias(self, module_name: str) -> tuple[Tensor, Tensor]:
        return self._weights[f"{module_name}.weight"], self._weights[f"{module_name}.bias"]

    def _apply_linear(self, x: Tensor, module_name: str) -> Tensor:
        return functional.linear(x, *self._get_weight_and_bias(module_name))

    def _apply_layer_norm(self, x: Tensor, module_name: str) -> Tensor:
        return functional.layer_norm(x, x.shape[-1:], *self._get_weight_and_bias(module_name), 1e-12)

    def _apply_attention(self, x: Tensor, layer: str, module_name: str, mask: Tensor | None) -> Tensor:
        head_shape = (self._config["num_attention_heads"], -1)
        q, k, v = (
            self._apply_linear(x, f"{layer}.attention.{module_name}.{name}").unflatten(2, head_shape).transpose(1, 2)
            for name in ("query", "key", "value")
        )
        attention_output = functional.scaled_dot_product_attention(q, k, v, mask).transpose(1, 2).flatten(2)
        return self._apply_linear(attention_output, f"{layer}.attention.output.dense")

    def _apply_feed_forward(self, x: Tensor, layer: str) -> Tensor:
        return self._apply_linear(
            functional.gelu(self._apply_linear(x, f"{layer}.intermediate.dense")), f"{layer}.output.dense"
        )

    def _apply_conv(self, x: Tensor, module_name: str, stride: int = 1) -> Tensor:
        weight, norm_name = self._weights[f"{module_name}.convolution.weight"], f"{module_name}.normalization"
        running_statistics = self._weights[f"{norm_name}.running_mean"], self._weights[f"{norm_name}.running_var"]
        x = functional.conv2d(x, weight, None, stride, weight.shape[2] // 2)
        return functional.batch_norm(x, *running_statistics, *self._get_weight_and_bias(norm_name))


def _normalize_pixels(pixels: Tensor) -> Tensor:
    """Scale `pixels` to [-1, 1] in channels-first layout, for which cuDNN's f32 convolutions are optimized."""
    return (pixels.permute(0, 3, 1, 2) / 127.5 - 1).contiguous()
