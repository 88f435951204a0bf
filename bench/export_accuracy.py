"""python -m bench.export_accuracy RUN: what each precision of a CUB run loses on the test images.

RUN comes from `hrnfast train $HRNFAST_DATA/cub/train.csv -o RUN --freeze --image-size 160`.
"""

import json
import os
import sys
import tempfile
from pathlib import Path

from hrnfast.deploy import export_bundle
from hrnfast.report.evaluation import evaluate

CUB = Path(os.environ["HRNFAST_DATA"], "cub")
RESULT = Path(__file__).parent / "results" / "export-accuracy.json"

if __name__ == "__main__":
    rows = {}
    for precision in ("float32", "int8"):
        with tempfile.TemporaryDirectory() as bundle:
            manifest = export_bundle(sys.argv[1], bundle, precision=precision, images=[CUB / "train.csv"])
            figures = evaluate(bundle, CUB / "test.csv")
        rows[precision] = {key: figures[key] for key in ("count", "accuracy", "ece")}
        rows[precision] |= {
            "bytes": manifest["files"]["model.onnx"]["bytes"],
            "agreement": manifest["agreement"],
        }
        print(precision, rows[precision], flush=True)
    RESULT.write_text(json.dumps(rows, indent=1) + "\n")
