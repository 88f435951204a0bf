"""CNN-RNN on 256 COCO images: `python -m bench.methods_coco`.

There are too few images to say anything about accuracy. The run, its predictions and its pictures of
attention and of the label embedding land in .cache/coco.
"""

import os
from pathlib import Path

import hrnfast
from bench.methods_study import record
from bench.methods_tabular import COLUMNS
from hrnfast.cli.predict import predict
from hrnfast.report.neighbours import draw_neighbours

if __name__ == "__main__":
    data, out = Path(os.environ["HRNFAST_DATA"]) / "coco", Path(".cache/coco")
    labels, run = data / "labels.csv", out / "run"
    trunk = {"backbone": "resnet18.tv_in1k", "image_size": 224, "freeze": True}
    model = hrnfast.train(
        labels, run, taxonomy=data / "coco_12_80.csv", model="cnn-rnn", overwrite=True, **trunk
    )
    figures = hrnfast.evaluate(run, labels)
    record("methods-coco", ["cnn-rnn", 0], {key: figures[key] for key in ["count", *COLUMNS, "consistency"]})
    draw_neighbours(model, out / "neighbours.png")
    predict(
        run, sorted(data.glob("images/val*/*.jpg"))[:6], output=out / "labels.csv", explain=out / "attention"
    )
