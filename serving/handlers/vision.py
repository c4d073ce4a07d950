"""The built-in handlers for images."""

import base64
import binascii
import functools
import importlib
import io
from typing import Any

import torch

from .base import BaseHandler
from .context import Context, PredictionException
from .helpers import map_class_to_label, timed
from .rows import TensorRow, payload

try:
    from PIL import Image
    from torchvision import transforms
except ModuleNotFoundError as error:
    error.add_note("The image handlers need torchvision: pip install torchvision")
    raise

_IMAGENET = transforms.Compose(
    [
        transforms.Resize(256),
        transforms.CenterCrop(224),
        transforms.ToTensor(),
        transforms.Normalize((0.485, 0.456, 0.406), (0.229, 0.224, 0.225)),
    ]
)


class VisionHandler(BaseHandler):
    """Takes image files, as bytes or base64, or pixels that need no `image_processing`."""

    image_processing: Any = transforms.Compose([transforms.ToTensor()])

    def initialize(self, context: Context) -> None:
        super().initialize(context)
        if not context.system_properties.get("limit_max_image_pixels", True):
            Image.MAX_IMAGE_PIXELS = None

    @timed
    def preprocess(self, data: list[Any]) -> Any:
        return torch.stack(self._images(data)).to(self.device)

    @functools.cached_property
    def ig(self) -> Any:
        return importlib.import_module("captum.attr").IntegratedGradients(self.model)

    def get_insights(self, tensor_data: Any, inputs: Any, target: Any = 0) -> list[Any]:
        target = int(target) if isinstance(target, bytearray | str) else target
        return self.ig.attribute(tensor_data, target=target, n_steps=15).tolist()

    def _images(self, rows: list[Any]) -> list[torch.Tensor]:
        if not isinstance(rows[0], TensorRow):
            return [self._image(payload(row)) for row in rows]
        groups = [next(iter(row.inputs.values())) for row in rows]
        groups = [[each] if isinstance(each, bytearray) or each.ndim == 3 else each for each in groups]
        self._examples_per_request = [len(group) for group in groups]
        return [self._image(each) for group in groups for each in group]

    def _image(self, given: Any) -> torch.Tensor:
        try:
            given = base64.b64decode(given) if isinstance(given, str) else given
            if not isinstance(given, bytes | bytearray):
                return torch.as_tensor(given, dtype=torch.float32)
            image: Image.Image = Image.open(io.BytesIO(given))
            image.load()
        except (OSError, TypeError, ValueError, binascii.Error, Image.DecompressionBombError) as error:
            cause = "" if isinstance(error, Image.UnidentifiedImageError) else f": {error}"
            raise PredictionException(f"The input is not an image that can be read{cause}", 400) from error
        # Other pipelines may want one channel, or four.
        return self.image_processing(image.convert("RGB") if self.image_processing is _IMAGENET else image)


class ImageClassifier(VisionHandler):
    image_processing = _IMAGENET
    topk = 5

    def set_max_result_classes(self, topk: int) -> None:
        self.topk = topk

    def get_max_result_classes(self) -> int:
        return self.topk

    @timed
    def postprocess(self, data: torch.Tensor) -> list[Any]:
        best = data.softmax(1).topk(min(self.topk, data.shape[1]))
        return map_class_to_label(best.values.tolist(), self.mapping, best.indices.tolist())


class ImageSegmenter(VisionHandler):
    """Gives each pixel's likeliest class and its probability."""

    image_processing = _IMAGENET

    @timed
    def postprocess(self, data: Any) -> list[Any]:
        probability, label = (data if isinstance(data, torch.Tensor) else data["out"]).softmax(1).max(1)
        return torch.stack([label.to(probability.dtype), probability], -1).tolist()


class ObjectDetector(VisionHandler):
    """For torchvision's detectors. Gives `{label: box, "score": score}` for each object."""

    threshold = 0.5

    @timed
    def postprocess(self, data: Any) -> list[Any]:
        images = data[1] if isinstance(data, tuple) else data  # A scripted detector gives its losses first.
        return [
            [
                map_class_to_label([[box]], self.mapping, [[label]])[0] | {"score": score}
                for box, label, score in zip(*(found[key].tolist() for key in ("boxes", "labels", "scores")))
                if score >= self.threshold
            ]
            for found in images
        ]
