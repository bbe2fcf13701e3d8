"""A GILL checkpoint as a script's input: what it was trained with, and refusing any other LLM or text encoder."""

import functools
from pathlib import Path

from mindseye.console import Refusal
from mindseye.formats import records, revisions
from mindseye.formats.files import file_digest
from mindseye.models import sources
from mindseye.models.presets import RELEASED_GILL_LLM
from mindseye.stage.stage import Stage
lazy from mindseye.models import checkpoints, load
lazy from mindseye.networks.gill import GILL
lazy from mindseye.networks.text_encoder import TextEncoder


class GillCheckpoint:
    """`record` is None for GILL's released file, which is for OPT-6.7B and Stable Diffusion 1.5."""

    def __init__(self, stage: Stage, path: Path, llm: str | None) -> None:
        if path.resolve() == stage.out.resolve():
            raise Refusal(f"{stage.out}: is the source too; choose another --out")
        self.path = path
        self.record = record = records.read_if_any(path, records.TrainedGill)
        if not record and stage.look_up(f"is {file_digest(path)} ours", lambda: "ours" in checkpoints.read(path)):
            raise Refusal(f"{path}: {records.record_path(path).name} is missing; it says which models this is for")
        stage.note_input(path, path, record)
        is_known = record and record.models["renderer"] != records.UNKNOWN  # not so if the targets had no record
        self.renderer = record.models["renderer"].name if record and is_known else ""
        self.reads_title = record.reads_title if record else False
        self.max_tokens = record.max_tokens if record else 2048
        self.curves = record.curves if record else None

        self.llm = stage.model("llm", llm or (record.models["llm"].name if record else RELEASED_GILL_LLM))
        if record:
            revisions.must_match(path, "LLM", record.models["llm"], self.llm.noted)

    @functools.cached_property
    def model(self) -> GILL:
        model = GILL.read(self.path)
        if not self.record:  # Vicuna is as wide as OPT, so the width alone proves nothing
            config, width = load.config(self.llm), model.img.shape[1]
            if config.model_type != "opt" or config.word_embed_proj_dim != width:
                made_for = f"an OPT {width} wide, not for {self.llm.name}"
                raise Refusal(f"{self.path}: GILL's released checkpoint is for {made_for}")
        return model

    def must_fit(self, renderer: str, shape: tuple[int, ...], fingerprint: str) -> None:
        """Refuse a text encoder other than the one that the mapper imitates. Without a record, only its shape tells."""
        own = (self.model.mapper.query_embs.shape[1], self.model.mapper.model.out_features)
        made_with = self.record.text_encoder if self.record else ""
        if own != tuple(shape) or (made_with and fingerprint and made_with != fingerprint):
            made_for = self.renderer or ("your own targets" if self.record else "Stable Diffusion 1.5")
            sizes = f"states of {own[0]} x {own[1]}"
            raise Refusal(f"{self.path}: made for the text encoder of {made_for} ({sizes}), not for that of {renderer}")

    def must_fit_renderer(self, renderer: sources.Source) -> None:
        encoder = TextEncoder(renderer)
        self.must_fit(renderer.name, encoder.shape, encoder.fingerprint())
