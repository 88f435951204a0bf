"""A run folder while it is being trained: who may write there, and what survives an interruption."""

from __future__ import annotations

import json
import os
import shutil
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from typing import Any, TypeVar

import torch

from hrnfast import runs
from hrnfast._extras import require
from hrnfast.images import File
from hrnfast.models.method import Method
from hrnfast.models.trunks import read_weights
from hrnfast.taxonomy.output import replacing
from hrnfast.training.options import Options
from hrnfast.training.runtime import Runtime

Saved = TypeVar("Saved", bound=dict[str, Any])
VERSION = 1
SETTINGS, LOGS = "settings.json", "logs"


class Folder:
    """With no ``path``, nothing is written and nothing is found."""

    def __init__(self, path: File | None, options: Options, runtime: Runtime) -> None:
        self.path = None if path is None else Path(path)
        self.options, self.runtime = options, runtime
        self.writes = path is not None and runtime.main
        self.writer: Any = None
        self.settings: dict[str, Any] = {}
        self.new = self.path is not None and not self.path.exists()
        if self.path is None or self.new:
            return
        names = {entry.name for entry in self.path.iterdir()}
        if not names & {runs.DESCRIPTION, runs.UNFINISHED}:
            if names:
                raise FileExistsError(f"{path} holds other files: choose an empty or a new folder")
        elif not (options.resume or options.overwrite):
            cure = "--resume to continue it" if runs.UNFINISHED in names else "another folder"
            raise FileExistsError(f"{path} already holds a run: give {cure}, or --overwrite to replace it")

    def work(self, name: str = "") -> Path:
        assert self.path is not None
        return self.path / runs.UNFINISHED / name

    @property
    def logs(self) -> Path:
        assert self.path is not None
        return self.path / LOGS

    def begin(self, settings: dict[str, Any]) -> bool:
        """Take the folder for a run with these ``settings``. False if that run has finished already."""
        if self.path is None:
            return True
        self.settings = json.loads(json.dumps({"version": VERSION, **settings}, default=os.fspath))
        started, finished = self.work(SETTINGS).exists(), (self.path / runs.DESCRIPTION).exists()
        resuming = self.options.resume and (started or finished)
        if resuming and started:
            self.compare(json.loads(self.work(SETTINGS).read_bytes()))
        elif resuming:
            self.compare((runs.describe(self.path).get("training") or {}).get("settings", {}))
        self.runtime.barrier()  # all have looked before anything changes
        if self.writes and not (resuming and started):
            self.clear()
            if not resuming:
                self.work().mkdir(parents=True)
                for old in self.logs.glob("events.out.tfevents.*"):
                    old.unlink()
                with replacing(self.work(SETTINGS)) as file:
                    file.write_text(json.dumps(self.settings), encoding="utf-8")
        self.runtime.barrier()
        return started or not resuming

    def compare(self, before: dict[str, Any]) -> None:
        for name, value in self.settings.items():
            if before.get(name) != value:
                change = "other data" if name == "data" else f"{name} = {before.get(name)}, not {value}"
                raise ValueError(f"cannot resume: {self.path} was started with {change}")

    def clear(self) -> None:
        if self.work().exists():
            self.work(SETTINGS).unlink(missing_ok=True)  # first, so that what is left is never trusted
            for name in map(Path, (runs.DESCRIPTION, runs.TAXONOMY, runs.WEIGHTS)):
                for half_written in self.work().parent.glob(f".{name.stem}.[0-9]*{name.suffix}"):
                    half_written.unlink()
            shutil.rmtree(self.work())

    def load(self, name: str) -> Any:
        if self.path is None or not self.work(f"{name}.pt").exists():
            return None
        return read_weights(self.work(f"{name}.pt"))

    def save(self, name: str, state: dict[str, Any]) -> None:
        if self.writes:
            with replacing(self.work(f"{name}.pt")) as temporary, temporary.open("wb") as file:
                torch.save(state, file)
                file.flush()
                os.fsync(file.fileno())

    def cached(self, name: str, compute: Callable[[], Saved]) -> Saved:
        """The result of ``compute``, which an interrupted run need not compute again."""
        if (result := self.load(name)) is None:
            result = compute()
            self.runtime.barrier()
            self.save(name, result)
        return result

    def open_log(self, step: int) -> None:
        """Start TensorBoard's log, hiding what an interrupted run logged after ``step``."""
        if self.writes:
            tensorboard = require("torch.utils.tensorboard", "train")
            self.writer = tensorboard.SummaryWriter(self.logs, purge_step=step + 1)

    def log(self, step: int, values: dict[str, float | None]) -> None:
        for name, value in values.items():
            if self.writer and value is not None:
                self.writer.add_scalar(name, value, step)

    def close_log(self) -> None:
        if self.writer:
            self.writer.close()
            self.writer = None

    def give_up(self) -> None:
        """After an error, leave nothing in the way of another try unless there is work to resume."""
        if self.path is None or not self.writes or any(self.work().glob("*.pt")):
            return
        self.clear()
        if self.new:
            shutil.rmtree(self.logs, ignore_errors=True)
            with suppress(OSError):
                self.path.rmdir()

    def finish(self, model: Method, record: dict[str, Any]) -> None:
        self.runtime.barrier()
        if self.path is not None and self.writes:
            runs.save(model, self.path, {"settings": self.settings, **record})
            self.clear()
        self.runtime.barrier()
