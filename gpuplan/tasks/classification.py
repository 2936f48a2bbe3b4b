"""Image classification. The spec's params control resizing, and its graph normalizes the pixels."""

from collections.abc import Callable, Iterable, Mapping
from itertools import islice
from typing import Any, NamedTuple

import numpy as np

from executors.interface import Array
from gpuplan.inputs.image_files import MAX_PIXEL_COUNT, read_image
from gpuplan.inputs.image_resizing import RESAMPLING_FILTERS
from specs.binding.binder import read_param
from specs.checkpoints.checkpoint import Checkpoint
from specs.checkpoints.huggingface import CONFIG_FILE, PREPROCESSOR_CONFIG_FILE
from specs.parser.syntax_tree import Spec
from specs.support.errors import UserError

BATCH_SIZE_BUCKETS = (1, 4, 16)
MAX_IMAGE_SIZE = 1024  # of the model input; published classifiers use up to 800


class Prediction(NamedTuple):
    name: str
    probability: float


class ImageClassifier:
    def __init__(
        self, spec: Spec, checkpoint: Checkpoint, run_model: Callable[[Mapping[str, Array]], Mapping[str, Array]]
    ):
        if "preprocessor" not in checkpoint.metadata:
            raise UserError(
                f"{checkpoint.path} has no {PREPROCESSOR_CONFIG_FILE} to specify image preprocessing. Download it."
            )
        params = {name: read_param(spec, checkpoint, name) for name in ("image_size", "resize", "resample")}
        for name in (name for name, value in params.items() if value is None):
            raise UserError(f"{spec.path} needs the param `{name}`, which specifies image resizing")
        self._crop_size, self._resize, self._resample = params.values()
        lengths = self._resize if isinstance(self._resize, tuple) else (self._resize, self._resize)
        is_resize_valid = len(lengths) == 2 and all(_is_valid_length(length, 2 * MAX_IMAGE_SIZE) for length in lengths)
        if not (is_resize_valid and type(self._crop_size) is int and _is_valid_length(self._crop_size, MAX_IMAGE_SIZE)):
            raise UserError(
                f"cannot resize an image to {self._resize} and crop it to {self._crop_size} pixels, "
                f"which must be an integer from 1 to {MAX_IMAGE_SIZE:,}; "
                f"correct {CONFIG_FILE} or {PREPROCESSOR_CONFIG_FILE}"
            )
        if type(self._resample) is not int or self._resample not in RESAMPLING_FILTERS:
            raise UserError(
                f"resample must be one of pillow's filters, 0 to 5, got {self._resample}; "
                f"correct {PREPROCESSOR_CONFIG_FILE}"
            )
        self._labels_by_id = checkpoint.metadata.get("id2label") or {}
        if not isinstance(self._labels_by_id, dict):
            raise UserError(
                f'id2label must be an object, as in {{"0": "cat"}}, got {type(self._labels_by_id).__name__}; '
                f"correct {CONFIG_FILE}"
            )
        self._run_model = run_model

    def classify_images(self, images: Iterable[Any], label_count: int) -> list[list[Prediction]]:
        if label_count < 1:
            raise UserError(f"top must be at least 1, got {label_count}")
        predictions, remaining_images = [], iter(images)
        while pixel_arrays := [
            self.preprocess_image(source) for source in islice(remaining_images, BATCH_SIZE_BUCKETS[-1])
        ]:
            batch_size = next(bucket for bucket in BATCH_SIZE_BUCKETS if bucket >= len(pixel_arrays))
            padding_count = batch_size - len(pixel_arrays)
            batch = np.stack(pixel_arrays + pixel_arrays[-1:] * padding_count)
            for probabilities in self._run_model({"pixels": batch})["probabilities"][: len(pixel_arrays)]:
                top_indices = np.argsort(-probabilities, kind="stable")[:label_count]
                predictions.append(
                    [
                        Prediction(str(self._labels_by_id.get(str(index), index)), float(probabilities[index]))
                        for index in top_indices
                    ]
                )
        return predictions

    def preprocess_image(self, source: Any) -> Array:
        """Return the center crop of the resized `source`, as float32 [crop_size, crop_size, 3] in [0, 255]."""
        image, crop_size = read_image(source), self._crop_size
        if isinstance(self._resize, tuple):
            height, width = map(int, self._resize)
        else:
            width, height = (int(int(self._resize) * length / min(image.size)) for length in image.size)
        if width * height > MAX_PIXEL_COUNT:  # an extreme aspect ratio can exceed it
            raise UserError(
                f"an image of {image.width} x {image.height} pixels exceeds {MAX_PIXEL_COUNT:,} when resized; crop it"
            )
        left, top = (width - crop_size) // 2, (height - crop_size) // 2
        cropped_image = image.resize((width, height), self._resample).crop(
            (left, top, left + crop_size, top + crop_size)
        )
        return np.asarray(cropped_image, np.float32)


def _is_valid_length(length: object, max_length: int) -> bool:
    return isinstance(length, int | float) and 1 <= length <= max_length
