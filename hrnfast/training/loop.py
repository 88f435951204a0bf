"""The training loop. Random choices follow from the seed and the step, so a resumed run repeats them."""

from __future__ import annotations

import math
import time
from collections.abc import Callable, Iterator
from dataclasses import dataclass

import torch
from torch import Tensor, nn

from hrnfast.models.method import Method, Schedule
from hrnfast.training.batches import augment, raw_batches
from hrnfast.training.examples import Examples
from hrnfast.training.folder import Folder
from hrnfast.training.runtime import Runtime, mix

LOG_EVERY = 50  # steps
ON_DEVICE = 4 << 30  # bytes of inputs that are moved to the device at once
Guesses = tuple[Tensor, Tensor]  # nodes [n, K] and their probabilities


class Objective(nn.Module):
    """A method's loss as a module's forward, which is what DDP watches."""

    def __init__(self, model: Method, cached: bool) -> None:
        super().__init__()
        self.model, self.cached = model, cached

    def forward(self, inputs: Tensor, target: Tensor) -> Tensor:
        return self.model.loss(inputs if self.cached else self.model.embed(inputs), target)


@dataclass
class Loop:
    """Fits ``model`` to ``examples``, from the checkpoint called ``name`` if there is one."""

    model: Method
    examples: Examples
    schedule: Schedule
    runtime: Runtime
    folder: Folder
    name: str
    guess: Callable[[int], Guesses] | None = None  # of the epoch; each epoch draws its labels from them
    validate: Callable[[], dict[str, float | None]] | None = None
    logged: bool = False

    def run(self) -> None:
        model, schedule, runtime, folder = self.model, self.schedule, self.runtime, self.folder
        self.per_epoch = len(self.examples) // schedule.batch_size
        self.steps = self.per_epoch * schedule.epochs
        objective = runtime.distribute(Objective(model, self.examples.has_features))
        optimizer = self.optimizer()
        scaler = torch.amp.GradScaler(runtime.device.type, enabled=runtime.dtype == torch.float16)
        rates = [group["lr"] for group in optimizer.param_groups]
        start = 0
        if saved := folder.load(self.name):
            model.load_state_dict(saved["model"])
            optimizer.load_state_dict(saved["optimizer"])
            if saved["scaler"]:
                scaler.load_state_dict(saved["scaler"])
            start = saved["step"]
        if self.logged:
            folder.open_log(start)

        # Casts cost more than half precision saves on a few rows of features.
        mixed = not self.examples.has_features or schedule.batch_size >= 64
        seed, losses, saved_at = mix(folder.options.seed, runtime.rank), [], time.monotonic()
        for step, inputs, target in runtime.track(self.batches(start), self.name, self.steps, start):
            runtime.seed(seed + step)
            model.progress = step / self.steps
            factor = schedule.decay(model.progress)
            for group, rate in zip(optimizer.param_groups, rates):
                group["lr"] = rate * factor
            with runtime.autocast(mixed):
                loss = objective(inputs, target)
            scaler.scale(loss).backward()
            scaler.step(optimizer)
            scaler.update()
            optimizer.zero_grad()
            losses.append(loss.detach())

            done = step + 1
            due = folder.writes and time.monotonic() - saved_at >= folder.options.checkpoint_every
            if due or done % LOG_EVERY == 0 or done == self.steps:
                folder.log(done, {"train/loss": _mean(losses, done), "train/lr": schedule.lr * factor})
                losses = []
            if self.validate and done % self.per_epoch == 0:
                folder.log(done, self.validate())
            if due:
                parts = {"model": model, "optimizer": optimizer, "scaler": scaler}
                folder.save(self.name, {"step": done, **{key: x.state_dict() for key, x in parts.items()}})  # type: ignore[attr-defined]
                saved_at = time.monotonic()
        model.progress = 1.0
        model.eval()

    def optimizer(self) -> torch.optim.Optimizer:
        schedule = self.schedule
        trainable = [(name, x) for name, x in self.model.named_parameters() if x.requires_grad]
        groups = [
            {"params": [x for name, x in trainable if name.startswith("trunk.") == in_trunk], "lr": lr}
            for in_trunk, lr in ((True, schedule.lr * schedule.trunk_lr), (False, schedule.lr))
        ]
        return schedule.optimizer([group for group in groups if group["params"]], lr=schedule.lr)

    def batches(self, start: int) -> Iterator[tuple[int, Tensor, Tensor]]:
        """(step, inputs, target) from step ``start`` on: this process's part of batches that all agree on."""
        examples, schedule, runtime = self.examples, self.schedule, self.runtime
        preprocessing = None if examples.has_features else self.model.preprocessing
        if not examples.has_files and examples.inputs.nbytes <= ON_DEVICE:
            examples = Examples(examples.taxonomy, examples.target, examples.inputs.to(runtime.device))
        size = schedule.batch_size // runtime.processes
        for epoch in range(start // self.per_epoch, schedule.epochs):
            generator = torch.Generator().manual_seed(mix(self.folder.options.seed, epoch, 1))
            # The samples that do not fill a batch sit this epoch out.
            order = torch.randperm(len(examples), generator=generator)[: self.per_epoch * schedule.batch_size]
            first = max(start, epoch * self.per_epoch)
            rows = order.view(-1, runtime.processes, size)[first % self.per_epoch :, runtime.rank]
            luck = torch.rand(len(examples), 3, generator=generator)[rows].to(runtime.device)
            target = self.labels(epoch, generator)[rows].to(runtime.device)
            self.model.train()
            for at, inputs in enumerate(
                raw_batches(examples, rows.flatten(), size, preprocessing, runtime.device)
            ):
                if preprocessing is not None:
                    inputs = augment(inputs, luck[at], preprocessing.size, schedule.shift, schedule.flip)
                    inputs = preprocessing.normalize(inputs)
                yield first + at, inputs.float(), target[at]

    def labels(self, epoch: int, generator: torch.Generator) -> Tensor:
        target = self.examples.target
        if self.guess is not None:
            nodes, shares = self.guess(epoch)
            target = nodes.cpu().gather(1, torch.multinomial(shares.cpu(), 1, generator=generator))[:, 0]
        return target[:, None] if self.model.label_sets and target.dim() == 1 else target


def _mean(losses: list[Tensor], step: int) -> float:
    if not math.isfinite(mean := float(torch.stack(losses).mean())):
        raise ValueError(f"the loss is {mean} by step {step}: try a lower learning rate, or precision fp32")
    return mean
