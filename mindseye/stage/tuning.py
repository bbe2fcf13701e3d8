"""The books of finetune.py: its inputs, its settings with their defaults filled in, and the model's record."""

from dataclasses import replace
from typing import Any

from mindseye.console import Refusal, say
from mindseye.formats.records import Finetuned, Pretrained, Run
from mindseye.formats.rows import Row
from mindseye.models.presets import Preset, table
from mindseye.models.schedules import Schedule
from mindseye.models.sources import must_match
from mindseye.networks.tasks import TASKS, Task
from mindseye.stage.stage import Stage
from mindseye.stage.writing import must_be_alike, must_fit, with_source
lazy from mindseye.formats.arrays import Features
lazy from mindseye.networks.inlg import Writer
lazy from mindseye.stage.steps import Steps


def recipe(stage: Stage, options: Any, preset: Preset) -> tuple[Task, Schedule]:
    """The task's settings and the preset's schedule, with whatever the flags change."""
    task, usual = TASKS[options.task], table(preset.name, "finetune")
    usual_switch = min(usual.pop("switch"), task.switch)
    schedule = stage.settings(Schedule, usual | {"warmup": min(usual["warmup"], task.warmup)})
    contrastive = stage.setting("contrastive", task.contrastive if options.features else 0)

    # The paper counts N out of 20 epochs. A shorter run switches at the same share, and by its last epoch.
    last_epoch = schedule.epochs - 1
    switch = stage.setting("switch", min(round(usual_switch / 20 * schedule.epochs), last_epoch))
    if contrastive and switch > last_epoch:
        raise Refusal(f"--switch {switch}: the last epoch is {last_epoch}; --contrastive 0 turns that loss off")

    lengths = {name: stage.setting(name, getattr(task, name)) for name in ("tokens_in", "tokens_out")}
    return replace(task, contrastive=contrastive, switch=switch, **lengths), schedule


def validation(stage: Stage, options: Any, features: Features | None) -> tuple[list[Row], Features | None]:
    rows = stage.rows(options.val, need=["text", "references"]) if options.val else []
    if not rows or not features:
        return rows, None
    val = stage.features(options.val_features, rows, options.val)
    must_be_alike(val, features)
    return val.rows, val


class Tuning:
    def __init__(self, stage: Stage, options: Any) -> None:
        self.stage, self.options = stage, options
        rows = stage.rows(options.rows, need=["text", "references"])
        pretrained = stage.record(options.mapper, Pretrained) if options.mapper else None
        self.features = features = stage.features(options.features, rows, options.rows) if options.features else None
        self.rows = features.rows if features else rows  # a row without a picture is left out
        preset = stage.preset(options.models)  # the training inputs' own: validation has no say in it
        self.val_rows, self.val_features = validation(stage, options, features)
        self.task, self.schedule = recipe(stage, options, preset)
        self.lm = stage.model("lm", options.lm or (preset.bart if self.task.bart else preset.gpt2))
        self.mapper_layers, self.mapper_activation = preset.mapper_layers, preset.mapper_activation
        if features and pretrained:  # a mapper speaks from one CLIP to one LM
            must_match(options.mapper, "LM", pretrained.models["lm"], self.lm.noted)
            must_match(options.mapper, "CLIP", pretrained.models["clip"], features.record.models["clip"])
            must_fit(stage, features, options.mapper)
        elif features:
            stage.resolved(mapper_layers=self.mapper_layers, mapper_activation=self.mapper_activation)
        stage.runs_on(options.device, options.precision)

    @property
    def name(self) -> str:
        if not self.features:
            return "text only"
        if self.options.shuffle_pictures:
            return "shuffled pictures"
        return "prefix + contrastive" if self.task.contrastive else "prefix only"

    def save(self, writer: Writer, steps: Steps) -> None:
        stage, options, task = self.stage, self.options, self.task
        switch = task.switch if task.contrastive else None
        curves = steps.curves()
        run = Run(name=self.name, seed=options.seed, group=stage.experiment, curves=curves, switch=switch)
        last = {name: curve[-1][1] for name, curve in curves.items()}
        record = Finetuned(
            task=options.task, contrastive=task.contrastive, switch=task.switch, shuffled=options.shuffle_pictures,
            tokens_in=task.tokens_in, tokens_out=task.tokens_out, run=with_source(run, self.features),
            models=self.features.record.models if self.features else {},
            val_loss=last.get("val_loss"), val_loss_shuffled=last.get("val_loss_shuffled"),
        )  # fmt: skip
        stage.save(record, writer.save)
        say(f"{stage.out}: {self.name}, {steps.examples} examples, {steps.total} steps")
