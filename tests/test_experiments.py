"""A call from Python and --again do all their work, and a patched function's results never pass for the file's."""

import importlib
import shlex
from pathlib import Path

import finetune
import generate
import metrics
from mindseye.models import presets
from mindseye.networks.clip import Clip
from mindseye.networks.llm import LLM
from mindseye.networks.renderer import Painter
from mindseye.networks.text_encoder import TextEncoder
from mindseye.stage.steps import Steps

import pytest
import tyro
from conftest import every_stage, interrupt, pictures, refused, run, spy, stored, words, write_rows


def call(command):
    """The same command, as a notebook would call it."""
    stage, *arguments = shlex.split(command)
    script = importlib.import_module(stage)
    script.main(tyro.cli(script.Options, args=arguments))


@pytest.fixture
def made(model):
    for command in (commands := every_stage(model)).values():
        run(command)
    return commands


def test_python_and_again_do_all_the_work_every_time(made, monkeypatch, capsys):
    work = [(Painter, "paint"), (LLM, "padded"), (Clip, "pixels"), (Clip, "texts"), (TextEncoder, "__call__")]
    spies = [spy(monkeypatch, *one) for one in [*work, (Steps, "log"), (generate, "write"), (metrics, "rep")]]

    def amount(start, command):
        for calls in spies:
            calls.clear()
        start(command)
        return [len(calls) for calls in spies]

    for name, command in list(made.items())[1:]:
        capsys.readouterr()
        again = amount(run, f"{command} --again")
        assert f"{name}: working again, since --again was given" in capsys.readouterr().out
        assert not any(amount(run, command)) and not any(amount(call, f"{command} --keep"))
        assert not any(amount(run, command))  # keep=True has left it the shell's own
        first = amount(call, command)  # nothing of a call from Python is stored yet
        assert any(first) and first == again == amount(call, command), name
        assert f"{name}: working again, since it was called from Python" in capsys.readouterr().out
        assert not any(amount(call, f"{command} --keep"))


def test_a_patched_loss_is_trained_on_and_is_not_taken_for_the_files(made, monkeypatch, capsys):
    before = Path("model/visual.pt").read_bytes()
    with monkeypatch.context() as patch:
        patch.setattr(finetune, "contrastive_loss", lambda t, v: (t - v).square().mean())
        call(made["model"])
    assert Path("model/visual.pt").read_bytes() != before
    run(made["model"])
    assert "since the caller (shell or Python) changed" in capsys.readouterr().out
    assert Path("model/visual.pt").read_bytes() == before


@pytest.mark.parametrize("keep", ["", "--keep"])
def test_patched_rows_reach_no_other_output(made, monkeypatch, keep):
    def scores(start, flags):
        start(made["likeness.json"].replace("likeness.json", "new/s.json") + flags)
        return stored(flags.split()[-1])["scores"]

    with monkeypatch.context() as patch:
        patch.setattr(Clip, "pixels", lambda self, pixels: pixels.flatten(1)[:, :16])
        patched = scores(call, f" {keep} --out new/patched.json")
    assert patched != stored("likeness.json")["scores"] == scores(run, " --keep --out new/plain.json")


def test_an_unfinished_experiment_is_resumed_only_when_asked(model, monkeypatch):
    write_rows("r.jsonl", [{"text": "a", "references": ["b."] * 4}])
    command = f"finetune r.jsonl --task custom --lm {model('gpt2')} --epochs 1 --batch-size 1 --save-every 0"
    for first, second, left in ((call, run, 4), (call, call, 4), (run, "--again", 4), (call, "--keep", 2)):
        out = f" --out m{len(list(Path().iterdir()))}"
        with monkeypatch.context() as patch, pytest.raises((KeyboardInterrupt, SystemExit)):
            interrupt(patch, Steps, "log", 3)
            first(command + out)
        steps = spy(monkeypatch, Steps, "log")
        first(f"{command} {second}{out}") if isinstance(second, str) else second(command + out)
        assert len(steps) == left


def test_the_report_does_not_pool_two_calls_from_python(made, monkeypatch):
    for name in ("baseline", "mine"):
        call(made["texts.jsonl"].replace("--out texts", f"--out {name}"))
        call(f"metrics {name}.jsonl --rows rows.jsonl --only distinct_2_chars --out {name}.json")
        monkeypatch.setattr(generate, "greedy", lambda logits, rows: logits.argmin(-1))
    call("report baseline.json mine.json --out r.html")
    assert "(mine) minus prefix + contrastive (baseline)" in words("r.html") and "different code" not in words("r.html")


def test_imagine_hands_on_its_caller_and_again(made, monkeypatch):
    run(command := "imagine 'A dog' --model model --out seen")
    calls = spy(monkeypatch, Clip, "pixels")
    run(command), run(f"{command} --again"), call(command), call(command)
    assert len(calls) == 3


def test_every_value_that_the_preset_gives_a_renderer_counts(model, monkeypatch, capsys):
    write_rows("rows.jsonl", ["a dog"])
    usual = {"num_inference_steps": 2, "guidance_scale": 7.5}

    def drawn(stage, flags="", **values):
        monkeypatch.setitem(presets.SAMPLING, "sd", usual | values)
        run(f"{stage} rows.jsonl --renderer {model('sd')} --precision float32 --out {stage[:3]} {flags}")
        return pictures(stage[:3])["1"]

    for stage in ("render", "wit_images --method truncate"):
        assert drawn(stage).shape == (16, 16, 3) and drawn(stage, width=32).shape == (16, 32, 3)
        assert drawn(stage, "--size 16x16", width=32).shape == (16, 16, 3)
        assert (drawn(stage) != drawn(stage, guidance_rescale=1)).any()
    for wrong in ({"negative_prompt": "fog"}, {"steps": 4}):
        monkeypatch.setitem(presets.SAMPLING, "sd", usual | wrong)
        assert "presets.toml: " in refused(f"render rows.jsonl --renderer {model('sd')} --out p")
