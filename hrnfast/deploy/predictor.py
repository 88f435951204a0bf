"""Answers for images, from a run folder or a bundle alike."""

import copy
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from hrnfast import runs
from hrnfast.calibration import Calibration
from hrnfast.decoding import Decoder, Prediction
from hrnfast.deploy.inputs import image_files, model_input
from hrnfast.deploy.manifest import is_bundle, read_manifest, taxonomy_of
from hrnfast.deploy.networks import Network, bundle_network, run_networks
from hrnfast.images import File, OnError, Preprocessing, read_batches
from hrnfast.models.method import Method

# Pixels in a batch. On the CPU, more would only push a layer's maps out of the cache.
BATCH_PIXELS = {"cpu": 8 * 160**2, "cuda": 64 * 448**2}
MOST_ROWS, MOST_SCORES = 256, 2**26


class Predictor:
    """``predictor(pixels)`` gives a `Prediction`, and ``predictor.stream(paths)`` one for each batch.

    Args:
        source: a run folder, a bundle, or a model in memory, which is copied.
        device: by default a GPU, if there is one and the source can use it.
        threshold, accuracy: where answers stop, as in `Method.decoder`. A bundle's default is the threshold
            that it was exported with.
        allow: a bool mask over the classes, [C], for every image.
        batch_size: the most rows that go through the network at once. The default follows the image size.
        half: whether a run's convolutions work in float16 on a GPU.
    """

    model: Method | None = None  # a run's network, in float32
    _features: Network | None = None

    def __init__(
        self,
        source: File | Method,
        *,
        device: torch.device | str | None = None,
        threshold: float | None = None,
        accuracy: float | None = None,
        allow: Tensor | None = None,
        batch_size: int | None = None,
        half: bool = True,
    ) -> None:
        if batch_size is not None and batch_size < 1:
            raise ValueError(f"batch_size must be at least 1, not {batch_size}")
        if not isinstance(source, Method) and is_bundle(Path(source)):
            self._open_bundle(Path(source), device, threshold, accuracy)
        else:
            self.device = _device(device, use_gpu=True)
            model = copy.deepcopy(source) if isinstance(source, Method) else runs.load(source)
            self.taxonomy, self.preprocessing = model.taxonomy.to("cpu"), model.preprocessing
            self.decoder, self._example = model.decoder(threshold, accuracy), model_input(model)
            self.model = model.to(self.device).eval()
            self._scores, self._features = run_networks(self.model, self.device, half)
        self.decoder.to(self.device)
        self.kind, self.allow = self.decoder.kind, None if allow is None else allow.to(self.device)
        self.batch_size = batch_size or self._fitting_rows()

    def _fitting_rows(self) -> int:
        rows = min(MOST_ROWS, MOST_SCORES // len(self.taxonomy))
        if self.preprocessing:
            pixels = BATCH_PIXELS.get(self.device.type, BATCH_PIXELS["cpu"])
            rows = min(rows, pixels // self.preprocessing.size**2)
        return max(rows, 1)

    def _open_bundle(
        self, bundle: Path, device: Any, threshold: float | None, accuracy: float | None
    ) -> None:
        manifest = read_manifest(bundle)
        self.device = _device(device, use_gpu="engine" in manifest)
        self.taxonomy = taxonomy_of(manifest)
        self.preprocessing = manifest["preprocessing"] and Preprocessing(**manifest["preprocessing"])
        if threshold is not None and accuracy is not None:
            raise ValueError("give a threshold or an accuracy, not both")
        temperature, stop = manifest["temperature"], manifest["threshold"]
        if threshold is not None or accuracy is not None:
            temperature, stop = Calibration.from_dict(manifest["calibration"]).settings(accuracy)
        self.decoder = Decoder(
            self.taxonomy, manifest["kind"], stop if threshold is None else threshold, temperature
        )
        first = next(iter(manifest["inputs"].values()))
        self._example = torch.zeros(1, *first["shape"][1:], dtype=getattr(torch, first["dtype"]))
        self._scores = bundle_network(bundle, manifest, self.device)

    def __call__(self, inputs: Tensor, allow: Tensor | None = None) -> Prediction:
        """Answers for uint8 [B, channels, size, size], or for float32 [B, F] if the run reads features.

        ``allow``, [C] or [B, C], takes the place of the predictor's own mask. Results are on its device.
        """
        if self.model is not None and self.model.multi_label:
            raise ValueError(
                "this run predicts sets of labels: call model.label_set(predictor.features(inputs))"
            )
        return self.decoder(self.scores(inputs), self.allow if allow is None else allow.to(self.device))

    def scores(self, inputs: Tensor) -> Tensor:
        """The network's raw scores, for `marginals` or ``predictor.decoder.topk``."""
        return self._in_batches(self._scores, inputs)

    def features(self, inputs: Tensor) -> Tensor:
        """What a run's trunk makes of the inputs: ``predictor.model.embed``."""
        if self._features is None:
            raise ValueError("a bundle gives scores only: this needs the run folder")
        return self._in_batches(self._features, inputs)

    def batches(
        self, paths: Iterable[File], on_error: OnError | None = None
    ) -> Iterator[tuple[list[Any], Tensor]]:
        """(paths, pixels) for image files, which threads decode ahead of the caller in constant memory.

        A file that cannot be read goes to ``on_error(path, error)``, and raises if there is none.
        """
        if self.preprocessing is None:
            raise ValueError("this model was trained on precomputed features, and reads no images")
        return read_batches(paths, self.preprocessing, self.batch_size, on_error)

    def stream(
        self, paths: File | Iterable[File], on_error: OnError | None = None
    ) -> Iterator[tuple[list[Path], Prediction]]:
        """(paths, their answers on the CPU) for any number of image files and folders, as in `batches`."""
        for read, pixels in self.batches(image_files(paths), on_error):
            yield read, Prediction(*(field.cpu() for field in self(pixels)))

    @torch.no_grad()
    def _in_batches(self, network: Network, inputs: Tensor) -> Tensor:
        inputs, example = torch.as_tensor(inputs), self._example
        if inputs.is_floating_point() and example.is_floating_point():
            inputs = inputs.float()
        if inputs.dtype != example.dtype or inputs.shape[1:] != example.shape[1:]:
            hint = "; `preprocessing.read(path)` gives one image" if self.preprocessing else ""
            raise ValueError(
                f"the input must be {example.dtype} of shape [B, {', '.join(map(str, example.shape[1:]))}], "
                f"not {inputs.dtype} of shape {[*inputs.shape]}{hint}"
            )
        with torch.autocast(self.device.type, enabled=False):
            if not len(inputs):
                return network(example)[:0]
            if len(inputs) <= self.batch_size:
                return network(inputs)
            return torch.cat([network(part) for part in inputs.split(self.batch_size)])


def _device(device: torch.device | str | None, use_gpu: bool) -> torch.device:
    if device is None:
        device = "cuda" if use_gpu and torch.cuda.is_available() else "cpu"
    try:
        return torch.empty(0, device=device).device
    except (RuntimeError, AssertionError) as error:
        raise ValueError(f"cannot use the device {device}: {str(error).splitlines()[0]}") from error
