"""``hrnfast predict``."""

import sys
from collections import Counter
from collections.abc import Iterator
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

from typer import Argument, Option

if TYPE_CHECKING:
    from torch import Tensor

    from hrnfast.deploy.answering import Answered, Answerer

Threshold = Annotated[float | None, Option(help="Stop at the last node that is this probable.")]
Accuracy = Annotated[float | None, Option(help="Stop where this share of the answers is right.")]


def predict(
    run: Annotated[Path, Argument(help="A run folder, or an exported bundle.")],
    images: Annotated[
        list[Path],
        Argument(help="Images, folders of them or CSV files with a `path` column; or one .npy of features."),
    ],
    output: Annotated[
        Path | None, Option("--output", "-o", help="The CSV file; else standard output.")
    ] = None,
    threshold: Threshold = None,
    accuracy: Accuracy = None,
    rank: Annotated[str | None, Option(help="Answer at this rank.")] = None,
    top: Annotated[int, Option(min=0, help="Also list this many best classes, or nodes of --rank.")] = 0,
    allow: Annotated[Path | None, Option(help="Clades to keep, one a line; !name drops one.")] = None,
    explain: Annotated[Path | None, Option(help="Draw each image's Grad-CAM into this folder.")] = None,
    batch_size: Annotated[int | None, Option(min=1, help="By default it follows the image size.")] = None,
    device: Annotated[str | None, Option(help="By default a GPU if there is one.")] = None,
    half: Annotated[bool, Option(help="Run a run's convolutions in float16 on a GPU.")] = True,
) -> None:
    """Identify images: a CSV row for each, with a name and a confidence at every rank."""
    from hrnfast.deploy.answering import Answerer
    from hrnfast.deploy.inputs import feature_batches, image_files
    from hrnfast.deploy.predictor import Predictor
    from hrnfast.taxonomy.answers import Answers
    from hrnfast.taxonomy.columns import IMAGE_SUFFIXES
    from hrnfast.taxonomy.lists import read_mask
    from hrnfast.taxonomy.output import csv_writer, refuse_overwriting

    refuse_overwriting(output, allow, *images)
    if output and output.suffix.lower() in IMAGE_SUFFIXES:  # as in `predict RUN -o *.jpg`
        raise ValueError(f"{output} names an image: give a CSV file as the output")
    predictor = Predictor(
        run, device=device, threshold=threshold, accuracy=accuracy, batch_size=batch_size, half=half
    )
    top = min(top, len(predictor.taxonomy))
    answerer = Answerer(predictor, rank, top, read_mask(allow, predictor.taxonomy) if allow else None)
    pictures = Pictures(answerer, explain) if explain else None
    answers, done, skipped, broken = Answers(predictor.taxonomy, top), 0, 0, 0

    def skip(path: Path, error: OSError) -> None:
        nonlocal skipped
        skipped += 1
        print(f"skipped: {error}", file=sys.stderr)

    batches: Iterator[tuple[list[Any], Any]]
    if predictor.preprocessing:
        column, batches = "path", predictor.batches(image_files(images), skip)
    elif len(images) == 1:
        column, batches = "row", feature_batches(images[0], predictor.batch_size)
    else:
        raise ValueError("this model was trained on precomputed features: give one .npy file of them")
    with csv_writer(output, [column, *answers.header, *["picture"] * bool(pictures)]) as write:
        for names, inputs in batches:
            if pictures:
                (owners, prediction, best), files = pictures.draw(names, inputs)
            else:
                owners, prediction, best = answerer(inputs)
            rows = zip(owners, answers.rows(*prediction, best))
            write([str(names[at]), *row, *([str(files[at])] if pictures else [])] for at, row in rows)
            done += len(names)
            broken += int(prediction.confidence.isnan().sum())
        if not done:
            raise ValueError(f"found nothing readable in {images[0]}{' and the rest' * (len(images) > 1)}")
    if broken:
        advice = ": try --no-half" if half and predictor.model and predictor.device.type == "cuda" else ""
        print(
            f"note: the network gave NaN or infinity for {broken:,}, with no answer{advice}", file=sys.stderr
        )
    if output or skipped:
        print(f"Predicted {done:,}" + f", skipped {skipped:,} unreadable" * bool(skipped), file=sys.stderr)


class Pictures:
    """Answers batches of images and draws each answer's Grad-CAM, both from one forward pass."""

    def __init__(self, answerer: "Answerer", folder: Path) -> None:
        model = answerer.predictor.model
        if model is None or model.preprocessing is None:
            raise ValueError("--explain needs the run folder of a model that reads images")
        self.model, self.answerer, self.folder = model, answerer, folder
        self.copies: Counter[str] = Counter()  # of the names that clashed

    def draw(self, images: list[Any], pixels: "Tensor") -> tuple["Answered", list[Path]]:
        from hrnfast.report.explain import Explanation

        explanation = Explanation(self.model, pixels)
        answered = owners, prediction, _ = self.answerer(pixels, explanation.scores)
        nodes: list[dict[int, float]] = [{} for _ in images]
        for owner, path, prob in zip(owners, prediction.path.tolist(), prediction.prob.tolist()):
            nodes[owner].update((node, share) for node, share in zip(path, prob) if node >= 0)
        self.folder.mkdir(parents=True, exist_ok=True)
        files = [self._new_file(image.stem) for image in images]
        explanation.save(nodes, files)
        return answered, files

    def _new_file(self, stem: str) -> Path:
        """Nothing is overwritten: a file of that name might be one of the images."""
        file = self.folder / f"{stem}.png"
        while file.exists():
            self.copies[stem] += 1
            file = self.folder / f"{stem}-{self.copies[stem] + 1}.png"
        file.touch()
        return file
