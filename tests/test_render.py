import errno
import json
import shutil
from pathlib import Path

import render
from mindseye.formats import files, revisions
from mindseye.formats.rows import row_seed
from mindseye.models import load, sources
from mindseye.models.hardware import CPU
from mindseye.networks.clip import Clip, pooled

import numpy as np
import pytest
import torch
from conftest import interrupt, lines, pictures, refused, run, same_pictures, spy, stored, write_rows
from PIL import Image

ROWS = [{"id": "../a", "text": "a dog"}, {"id": "b", "text": "a cat"}, {"id": "c", "text": "long " * 40}]
WRAPPED = RuntimeError("as torch.save reports Ctrl-C")
WRAPPED.__context__ = KeyboardInterrupt()


@pytest.fixture
def draw(model):
    write_rows("rows.jsonl", ROWS)
    return f"render rows.jsonl --renderer {model('sd')} --steps 2 --precision float32"


def test_a_row_draws_the_same_in_any_batch_or_order(draw):
    run(f"{draw} --out together")
    write_rows("rows.jsonl", ROWS[::-1])
    run(f"{draw} --out alone --batch-size 1")
    assert same_pictures(pictures("together"), pictures("alone"))
    assert [row["id"] for row in lines("alone/index.jsonl")] == ["c", "b", "../a"]
    assert {path.parent.name for path in Path().rglob("*.png")} == {"together", "alone"}


def test_only_what_changed_is_drawn_again(draw, model, monkeypatch):
    run(f"{draw} --out p")
    first, calls = pictures("p"), spy(monkeypatch, render, "draw")
    run(f"{draw} --out p")
    assert not calls
    write_rows("rows.jsonl", [*ROWS[:2], {"id": "c", "text": "a fish"}])
    next(Path("p").glob(lines("p/index.jsonl")[0]["file"])).unlink()
    run(f"{draw} --out p")
    assert [prompt for call in calls for prompt in call[1]] == ["a dog", "a fish"]
    for change in ("--seed 1", f"--renderer {model('sd-2')}", "--guidance 2"):
        run(f"{draw} --out p {change}")
        assert not np.array_equal(pictures("p")["b"], first["b"])
        assert len(list(Path("p").glob("*.png"))) == 3


def test_cut_prompts_are_counted_and_the_revision_is_recorded(draw, model, capsys):
    run(f"{draw} --out p")
    assert "1 prompts cut" in capsys.readouterr().out
    assert stored("p/record.json")["models"]["renderer"]["revision"] == revisions.revision(model("sd"))


def test_a_nan_picture_is_redrawn_with_the_next_seed(draw, monkeypatch):
    real = render.draw

    def unlucky(pipeline, jobs, seeds, sampling):
        output = real(pipeline, jobs, seeds, sampling)
        output.images[np.array(seeds) == row_seed(0, "b"), 0, 0] = np.nan
        return output

    monkeypatch.setattr(render, "draw", unlucky)
    run(f"{draw} --out p")
    assert [(row["seed"] - row_seed(0, row["id"]), row["status"]) for row in lines("p/index.jsonl")] == [
        (0, "ok"),
        (1, "ok"),
        (0, "ok"),
    ]


def test_what_the_safety_checker_blanks_is_marked_and_never_passed_on(draw, model, monkeypatch):
    assert "blanked by the safety checker" in refused(f"{draw} --out none --renderer {model('prudish')}")
    real = render.draw

    def prudish(pipeline, prompts, seeds, sampling):
        output = real(pipeline, prompts, seeds, sampling)
        output.nsfw_content_detected = [prompt == "a cat" for prompt in prompts]
        return output

    monkeypatch.setattr(render, "draw", prudish)
    run(f"{draw} --out p")
    assert [row["status"] for row in lines("p/index.jsonl")] == ["ok", "blanked by the safety checker", "ok"]
    run(f"features p --clip {model('clip')} --out f.npy")
    assert list(stored("f.npy.json")["left_out"]) == ["b"] and len(list(Path("p").glob("*.png"))) == 2


def test_a_run_of_nan_pictures_fails_and_is_not_kept_as_done(draw, monkeypatch):
    with monkeypatch.context() as patched:
        patched.setattr(render, "starting_noise", lambda *given, real=render.starting_noise: real(*given) * np.nan)
        assert "--precision float32" in refused(f"{draw} --out p")
    run(f"{draw} --out p")
    assert len(pictures("p")) == 3


@pytest.mark.parametrize("guidance", [1, 4])
@pytest.mark.parametrize("scheduler", ["PNDMScheduler", "EulerAncestralDiscreteScheduler"])
def test_the_loop_draws_what_the_pipeline_does(model, scheduler, guidance):
    pipeline = load.pipeline(sources.find_renderer(str(model("sd"))), CPU)
    pipeline.scheduler = getattr(load.diffusers(), scheduler).from_config(pipeline.scheduler.config)
    sampling = {"num_inference_steps": 3, "guidance_scale": guidance, "width": 32, "height": 16}
    theirs = pipeline(
        ["a", "b"], generator=[torch.Generator().manual_seed(s) for s in (1, 2)], output_type="np", **sampling
    )
    np.testing.assert_allclose(render.draw(pipeline, ["a", "b"], [1, 2], sampling).images, theirs.images, atol=1e-5)


def test_a_folder_of_pictures_has_a_page_with_their_prompts(draw):
    write_rows("rows.jsonl", ["<script>a dog"])
    run(f"{draw} --out p --size 32x16")
    page = Path("p/index.html").read_text()
    assert (
        "&lt;script&gt;a dog" in page
        and lines("p/index.jsonl")[0]["file"] in page
        and pictures("p")["1"].shape == (16, 32, 3)
    )


def test_best_of_keeps_the_candidate_nearest_to_the_text(draw, model):
    run(f"{draw} --out best --best-of 4 --batch-size 3 --clip {model('clip')}")
    pipeline, clip = load.pipeline(sources.find_renderer(str(model("sd"))), CPU), Clip(str(model("clip")))
    for row in lines("best/index.jsonl"):
        seeds = [row_seed(0, row["id"]) + k for k in range(4)]
        drawn = pipeline(
            [row["prompt"]] * 4, num_inference_steps=2, generator=[torch.Generator().manual_seed(s) for s in seeds]
        )
        assert row["seed"] == seeds[(clip.pictures(drawn.images) @ pooled(clip, "", row["prompt"])).argmax()]


def test_half_precision_weights_load_in_either_precision(draw, model):
    import diffusers

    diffusers.DiffusionPipeline.from_pretrained(model("lcm"), dtype=torch.float16).save_pretrained("half")
    for precision in ("auto", "float32"):
        run(f"{draw} --renderer half --out {precision} --precision {precision}")
        assert pictures(precision)["b"].std() > 1


@pytest.mark.parametrize(
    ("owner", "name", "error", "message"),
    [
        (render, "draw", KeyboardInterrupt, "130"),
        (render, "draw", WRAPPED, "130"),
        (render, "draw", torch.OutOfMemoryError("CUDA out of memory"), "drawing 1 at a time: lower --size, or"),
        (Image.Image, "save", OSError(errno.ENOSPC, "No space left on device"), "p: No space left"),
    ],
)
def test_after_a_fault_the_same_command_finishes(draw, monkeypatch, owner, name, error, message):
    run(f"{draw} --out unbroken")
    calls = interrupt(monkeypatch, owner, name, 2, error)
    with pytest.raises(SystemExit, match=message):
        run(f"{draw} --out p --batch-size 1")
    assert "unfinished" in refused("features p --out f.npy")
    run(f"{draw} --out p --batch-size 1")
    assert len(calls) == 4 and same_pictures(pictures("p"), pictures("unbroken"))


def test_a_missing_model_is_one_line_and_costs_no_pictures(draw, model):
    run(f"{draw} --out p")
    before = pictures("p")
    shutil.copytree(model("sd"), "broken")
    shutil.rmtree("broken/unet")
    for name in ("./withdrawn", "broken"):
        message = refused(f"{draw} --out p --renderer {name}")
        assert all(part in message for part in (name.strip("./"), "--renderer", "--models pocket"))
    assert same_pictures(before, pictures("p")) and stored("p/record.json")["complete"]


def test_an_output_that_is_not_ours_or_is_in_use_is_refused(draw):
    Path("mine").mkdir()
    Path("mine/holiday.png").write_text("precious")
    assert "did not make" in refused(f"{draw} --out mine")
    assert "must be a folder" in refused(f"{draw} --out rows.jsonl")
    assert [path.name for path in Path("mine").iterdir()] == ["holiday.png"]
    with files.locked(Path("busy")):
        assert refused(f"{draw} --out busy") == "busy: another run is writing it"
    assert refused(f"{draw} --out p --batch-size 0") == "--batch-size 0: must be more than 0"


def test_a_pipeline_folder_cannot_run_its_own_code(draw, model):
    shutil.copytree(model("sd"), "sly")
    Path("sly/unet/mine.py").write_text("open('ran', 'w')\nfrom diffusers import UNet2DConditionModel")
    Path("sly/model_index.json").write_text(
        json.dumps(stored("sly/model_index.json") | {"unet": ["mine", "UNet2DConditionModel"]})
    )
    assert "cannot load" in refused(f"{draw} --out p --renderer sly") and not Path("ran").exists()


@pytest.mark.parametrize(
    ("kind", "name", "steps", "guidance"),
    [
        ("flux", "FLUX.1-schnell", 4, "0"),
        ("sd3", "stable-diffusion-3.5-large-turbo", 4, "0"),
        ("zimage", "z-image-turbo", 8, "0"),
        ("sd3", "unknown", 28, "7 (its pipeline's default)"),
    ],
)
def test_a_renderer_draws_with_its_makers_values_and_says_so(model, monkeypatch, capsys, kind, name, steps, guidance):
    write_rows("rows.jsonl", ["a dog"])
    shutil.copytree(model(kind), name)
    taken = spy(monkeypatch, load.diffusers().FlowMatchEulerDiscreteScheduler, "step")
    run(f"render rows.jsonl --renderer {name} --size 32x16 --out p")
    said = capsys.readouterr().out
    assert f"{name} draws with --steps {steps} " in said and f"--guidance {guidance}\n" in said
    assert len(taken) == steps and pictures("p")["1"].shape == (16, 32, 3)
    assert "multiples of 16" in refused(f"render rows.jsonl --renderer {name} --size 40x16 --out p")


def test_a_folder_with_only_half_precision_files_opens(draw, model):
    half = load.diffusers().DiffusionPipeline.from_pretrained(model("sd"), dtype=torch.float16)
    half.save_pretrained("half", variant="fp16")
    run(f"{draw} --out exact")
    for precision in ("auto", "float32"):
        run(f"{draw} --renderer half --out {precision} --precision {precision}")
        assert np.abs(pictures(precision)["b"] - pictures("exact")["b"]).mean() < 5
