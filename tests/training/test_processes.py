"""Training in several processes, and in processes that are killed. Run as a script, this is their program."""

import itertools
import os
import signal
import subprocess
import sys
from pathlib import Path

import pytest
import torch

import hrnfast
from hrnfast.training import Examples, loop, train
from tests.training.samples import TINY, TREE, blobs, same_weights

ROOT = Path(__file__).parents[2]
EXACT = {"device": "cpu", "precision": "fp32", "progress": False}


def shared_runs(folder):
    """One leaf label in each batch of the paper's recipe, so that one of two processes always has none."""
    target = torch.tensor([3] + [TREE.index(f"family{number % 4}") for number in range(7)])
    lopsided = Examples(TREE, target, blobs((1,) * 8).inputs)
    small = {"model_options": {"level_width": 8}, **EXACT}
    train(lopsided, folder / "paper", recipe="paper", epochs=6, calibrate=False, **small)
    train(blobs().relabel(0.5), folder / "default", epochs=2, batch_size=16, **small)


def fragile_run(folder, **options):
    small = {"epochs": 2, "batch_size": 64, "model_options": {"level_width": 4}, "checkpoint_every": 0}
    return train(blobs().relabel(0.5), folder, **small, **EXACT, **options)


def killed_runs(folder, stride):
    """Kill a run just before its 1st, then (1 + stride)th, ... change to the disk, and resume it."""
    fragile_run(folder / "unbroken")

    def die_at(moment):
        changes = itertools.count()

        def watch(event, arguments):
            if event in ("os.rename", "os.remove", "os.mkdir", "os.rmdir") and next(changes) == moment:
                os.kill(os.getpid(), signal.SIGKILL)

        sys.addaudithook(watch)

    for moment in itertools.count(0, stride):
        if not (child := os.fork()):
            die_at(moment)
            fragile_run(folder / str(moment))
            os._exit(0)
        if os.waitpid(child, 0)[1] != signal.SIGKILL:
            return
        fragile_run(folder / str(moment), resume=True)


def launch(*arguments):
    environment = os.environ | {"OMP_NUM_THREADS": "1", "CUDA_VISIBLE_DEVICES": ""}
    subprocess.run([sys.executable, *map(str, arguments)], cwd=ROOT, env=environment, check=True, timeout=600)


def test_two_processes_learn_what_one_does(tmp_path):
    torchrun = ("-m", "torch.distributed.run", "--standalone", "--local-addr=127.0.0.1", "--nproc-per-node=2")
    launch(*torchrun, "-m", "tests.training.test_processes", tmp_path / "two")
    shared_runs(tmp_path / "one")
    for name in ("paper", "default"):
        one, two = (hrnfast.load(tmp_path / count / name) for count in ("one", "two"))
        same_weights(one, two, 1e-4)
        assert one.decoder().temperature == pytest.approx(two.decoder().temperature, rel=0.02)


def test_a_run_killed_at_any_moment_resumes_to_the_same_model(tmp_path):
    launch("-m", "tests.training.test_processes", tmp_path, 9)
    unbroken, folders = hrnfast.load(tmp_path / "unbroken"), list(tmp_path.glob("[0-9]*"))
    assert len(folders) > 6
    for folder in folders:
        same_weights(hrnfast.load(folder), unbroken)
        assert hrnfast.load(folder).calibration == unbroken.calibration
        assert sorted(os.listdir(folder)) == sorted(os.listdir(tmp_path / "unbroken"))


def test_fine_tuning_resumes_in_the_middle_of_an_epoch(tmp_path, photos, weights, monkeypatch):
    options = {"pretrained": weights, "relabel": 0.5, "epochs": 3, "batch_size": 12, "checkpoint_every": 0}
    options |= TINY | EXACT
    steps, forward = itertools.count(1), loop.Objective.forward

    def failing(*arguments):
        if next(steps) == 4:
            raise KeyboardInterrupt
        return forward(*arguments)

    unbroken = train(photos, **options)
    monkeypatch.setattr(loop.Objective, "forward", failing)
    with pytest.raises(KeyboardInterrupt):
        train(photos, tmp_path / "run", **options)
    with pytest.raises(ValueError, match="--resume"):
        hrnfast.load(tmp_path / "run")
    same_weights(train(photos, tmp_path / "run", resume=True, **options), unbroken)
    assert next(steps) == 8  # six steps in all, and the one that failed


if __name__ == "__main__":
    folder, *stride = sys.argv[1:]
    killed_runs(Path(folder), int(*stride)) if stride else shared_runs(Path(folder))
