"""The books of finetune.py and generate.py: the pictures that a model is given, and the record of its texts."""

from dataclasses import replace
from pathlib import Path

from mindseye.console import Refusal
from mindseye.formats.files import file_digest, relative
from mindseye.formats.records import RETRIEVED, Finetuned, Generated, Run, content
from mindseye.formats.rows import Row
from mindseye.models.sources import Source, must_match
from mindseye.stage.stage import Stage
lazy from mindseye.formats.arrays import Features
lazy from mindseye.models import checkpoints


def must_be_alike(val: Features, training: Features) -> None:
    must_match(val.path, "CLIP", val.record.models["clip"], training.record.models["clip"])
    val.must_be((training.width,), f"those of {training.path} are")


def must_fit(stage: Stage, features: Features, visual: Path) -> None:
    if sizes := stage.look_up(f"the sizes in {file_digest(visual)}", lambda: checkpoints.read(visual).get("sizes")):
        features.must_be((sizes["clip_width"],), f"{visual} takes")


def features_for(
    stage: Stage, trained: Finetuned, model: Path, path: Path | None, rows: list[Row], rows_path: Path
) -> Features | None:
    if ("clip" in trained.models) != bool(path):
        raise Refusal(f"{model}: trained {'without pictures; leave out' if path else 'with pictures; give'} --features")
    if path is None:
        return None
    features = stage.features(path, rows, rows_path)
    must_match(path, "CLIP", features.record.models["clip"], trained.models["clip"])
    must_fit(stage, features, model / "visual.pt")
    folder = features.record.folder and relative(path.parent / features.record.folder, stage.out.parent)
    stage.note("where the pictures lie", [folder, features.record.folder_digest], but_seeds="any")
    return features


def source_of(model: Path, trained: Finetuned) -> Source:
    return Source(str(model.resolve()), "--model", content(model, trained.files))


def with_source(run: Run, features: Features | None) -> Run:
    """The run, with where its pictures came from."""
    source = features.record.drawn_by if features else None
    is_found = source == RETRIEVED
    return replace(run, drawn_by=source.name if source and not is_found else None, retrieved=is_found)


def generated_record(stage: Stage, trained: Finetuned, features: Features | None) -> Generated:
    run = with_source(replace(trained.run, group=stage.experiment, task=trained.task), features)
    if run.retrieved:
        run = replace(run, name=f"{run.name}, retrieved")
    left_out = features.left_out if features else {}
    record = Generated(run=run, left_out=left_out, models=trained.models, model_set=trained.model_set)
    if not features or not features.record.folder or trained.shuffled:
        return record
    folder = relative(features.path.parent / features.record.folder, stage.out.parent)  # for the report's examples
    return replace(record, folder=folder, folder_digest=features.record.folder_digest)
