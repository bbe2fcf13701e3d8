"""Machines that the tests do not run on: a pretend GPU, an old one, half precision, a full disk, a hub that refuses."""

import os
import shutil
import warnings
from contextlib import nullcontext
from pathlib import Path
from types import SimpleNamespace

import render
from mindseye.console import Refusal
from mindseye.models import downloads, half_storage, hardware, load, offloading, presets, sources
from mindseye.models.hardware import CPU, Hardware
from mindseye.networks.llm import LLM

import numpy as np
import open_clip
import pytest
import torch
from conftest import interrupt, lines, photograph, pictures, refused, run, same_pictures, stored, write_rows
from fake_gpu import FakeGPU


def pretend(monkeypatch, kind="cuda", free=10**12):
    gpu = FakeGPU(kind)
    monkeypatch.setattr(hardware, "device", lambda _: gpu.device)
    monkeypatch.setattr(hardware, "half_precision", lambda _: torch.float32)
    monkeypatch.setattr(torch.optim.Optimizer, "_accelerator_graph_capture_health_check", lambda _: None)
    monkeypatch.setattr(
        sources.transformers().generation.utils.DeferredStopCheck, "is_supported", lambda *_, **__: False
    )  # it needs a real GPU's events
    monkeypatch.setenv("ACCELERATE_TORCH_DEVICE", str(gpu.device))
    monkeypatch.setattr(torch.cuda, "mem_get_info", lambda *_: (free, free))
    monkeypatch.setenv("HF_DEACTIVATE_ASYNC_LOAD", "1")  # the pretence holds in this thread alone
    return gpu


@pytest.mark.slow
@pytest.mark.parametrize("kind", ["cuda", "mps"])
def test_every_model_stage_keeps_its_tensors_on_the_gpu(model, monkeypatch, capsys, kind):
    sd, clip, gpt2, bart, llama, encoder = map(model, ["sd", "clip", "gpt2", "bart", "llama", "deberta"])
    Path("photos").mkdir()
    write_rows(
        "r.jsonl",
        [{"text": f"Row {i}.", "references": [f"c{i}."], "image": photograph(f"photos/{i}.png", i)} for i in range(3)],
    )
    Path("a.md").write_text("A mill stands by the river.\n\nA boat lies in the harbour.")
    gpu = pretend(monkeypatch, kind)
    commands = [
        f"render r.jsonl --models pocket --renderer {sd} --steps 2 --best-of 2 --clip {clip} --out p",
        f"retrieve r.jsonl --photos photos --clip {clip} --batch-size 2 --out found",
        f"features p --clip {clip} --out f.npy",
        f"features r.jsonl --captions --models pocket --renderer {sd} --out t.npy",
        f"pretrain_mapper r.jsonl --features f.npy --val r.jsonl --val-features f.npy --lm {gpt2} --out m.pt",
        f"finetune r.jsonl --task activitynet --features f.npy --mapper m.pt --lm {gpt2} --tokens-out 5 --epochs 2 --out a",
        f"finetune r.jsonl --task commongen --features f.npy --lm {bart} --tokens-out 5 --epochs 1 --out b",
        "generate r.jsonl --model a --features f.npy --top-p 0.9 --out a.jsonl",
        "generate r.jsonl --model b --features f.npy --beams 2 --out b.jsonl",
        f"wit_finetune r.jsonl --targets t.npy --val r.jsonl --val-targets t.npy --llm {llama} --epochs 2 --out g.pt",
        "wit_images r.jsonl --method gill --gill g.pt --steps 2 --out gill",
        f"wit_images r.jsonl --llm {llama} --no-draw --out asked",
        f"illustrate a.md --llm {llama} --sbert {encoder} --renderer {sd} --steps 2",
        f"metrics p --rows r.jsonl --clip {clip} --bertscore {encoder} --bertscore-layer 1 --sbert {encoder} --out s.json",
    ]
    for command in commands:
        before = gpu.ops
        with gpu:
            run(command)
        assert gpu.ops > before and f"on {kind}, float32" in capsys.readouterr().out, command
    assert len(stored("s.json")["scores"]) == 5 and len(lines("b.jsonl")) == 3 and os.environ["USE_HUB_KERNELS"] == "0"


@pytest.mark.parametrize(("unets", "unit"), [(1.4, "part"), (1, "layer")])
@pytest.mark.parametrize("renderer", ["sd", "lcm"])
def test_a_renderer_larger_than_the_gpu_draws_the_same(model, monkeypatch, capsys, renderer, unets, unit):
    write_rows("rows.jsonl", ["A dog."])
    draw = f"render rows.jsonl --renderer {model(renderer)} --steps 2 --precision float32"
    run(f"{draw} --out whole")
    monkeypatch.setenv("MINDSEYE_CACHE", "other")
    free = unets * (model(renderer) / "unet/diffusion_pytorch_model.safetensors").stat().st_size
    with pretend(monkeypatch, free=free) as gpu:
        run(f"{draw} --out offloaded")
    assert f"one {unit} at a time" in capsys.readouterr().out and gpu.ops > 100
    assert same_pictures(pictures("whole"), pictures("offloaded"))


@pytest.mark.parametrize("kind", ["cuda", "mps"])
def test_what_helps_a_cpu_is_not_done_on_a_gpu(model, monkeypatch, kind):
    shutil.copytree(model("qwen3"), "half")
    load.llm(sources.find(model("qwen3")), CPU).bfloat16().save_pretrained("half")
    assert os.environ["TRANSFORMERS_SDPA_FORCE_GQA"] == "1"
    monkeypatch.setattr(half_storage, "LARGE", 0)
    loads = []
    real = load.from_pretrained
    monkeypatch.setattr(load, "from_pretrained", lambda *given, **named: loads.append(named) or real(*given, **named))
    with pretend(monkeypatch, kind) as gpu:
        chosen = hardware.choose(precision="auto")
        lm, pipeline = load.llm(sources.find("./half"), chosen), load.pipeline(sources.find(model("sd")), chosen)
    assert not any(isinstance(layer, half_storage.HalfStored) for layer in [*lm.modules(), *pipeline.unet.modules()])
    assert os.environ["TRANSFORMERS_SDPA_FORCE_GQA"] == "0" and pipeline.vae.use_slicing
    assert loads[-1]["device_map"] == (gpu.device if kind == "cuda" else None)


def test_a_process_with_no_rows_can_step_in_float16(monkeypatch):
    class Scaled(hardware.Accelerator):  # as it is on a GPU
        def __init__(self, **settings):
            super().__init__(**settings)
            self.scaler = torch.amp.GradScaler("cpu")

    monkeypatch.setattr(hardware, "Accelerator", Scaled)
    scaler, weight = Hardware(CPU.device, torch.float16).accelerator().scaler, torch.zeros(1, requires_grad=True)
    weight.grad = torch.tensor([scaler.get_scale()])  # from the other processes
    scaler.step(torch.optim.SGD([weight], lr=1))
    assert weight.item() == -1


@pytest.mark.parametrize(
    ("command", "owner", "name", "advice"),
    [
        ("render rows.jsonl --out p", render, "draw", "drawing 2 at a time: lower --batch-size, or lower --size"),
        ("render rows.jsonl --out p", offloading, "place", "/sd: give --renderer a smaller model, or give --models"),
        ("illustrate a.md --method truncate --models pocket", offloading, "place", "/sd: give --renderer a smaller"),
    ],
)
def test_out_of_memory_advises_only_what_can_help(model, monkeypatch, command, owner, name, advice):
    write_rows("rows.jsonl", ["A dog.", "A cat."])
    Path("a.md").write_text("A mill stands by the river.")
    interrupt(monkeypatch, owner, name, 1, torch.OutOfMemoryError("CUDA out of memory"))
    message = refused(f"{command} --renderer {model('sd')} --steps 2 --seed 77")
    assert message.startswith("Out of GPU memory") and advice in message and "--device cpu" in message
    assert ("--batch-size" in message) == (name == "draw")


def test_out_of_memory_in_a_stage_that_illustrate_runs_names_illustrates_flags(model, monkeypatch):
    Path("a.md").write_text("A mill stands by the river.")
    interrupt(monkeypatch, LLM, "encode", 1, MemoryError())
    message = refused(f"illustrate a.md --method zero-shot --models pocket --llm {model('opt')}")
    assert message.startswith("Out of memory") and "--batch-size" in message and "--max-tokens" not in message


PYPIS = "sm_75 sm_80 sm_86 sm_90 sm_100 sm_120"


@pytest.mark.parametrize(
    ("built_for", "card", "refusal"),
    [
        *((PYPIS, card, "") for card in [(7, 5), (8, 9), (9, 0), (10, 3), (12, 1)]),
        (PYPIS, (7, 0), "No build of PyTorch 2.16 can"),
        (PYPIS, (11, 0), "another build"),
        (PYPIS, (13, 0), "another build"),
        (f"{PYPIS} compute_120", (13, 0), ""),
        (f"{PYPIS} compute_120", (11, 0), "another build"),
        ("sm_86 sm_90", (8, 0), "another build"),
        ("sm_100a", (10, 3), "another build"),
        ("sm_100f", (10, 3), ""),
    ],
)
def test_a_gpu_that_this_build_cannot_drive_is_refused(monkeypatch, built_for, card, refusal):
    monkeypatch.setattr(torch.version, "cuda", "13.2")
    monkeypatch.setattr(torch.cuda, "is_available", lambda: True)
    monkeypatch.setattr(torch.cuda, "get_device_capability", lambda: card)
    monkeypatch.setattr(torch.cuda, "get_arch_list", built_for.split)
    with pytest.raises(Refusal, match=f"{card[0]}.{card[1]}: .*{refusal}.*--device cpu") if refusal else nullcontext():
        assert hardware.choose().device.type == "cuda"


def test_a_driver_that_is_too_old_is_named(monkeypatch):
    write_rows("rows.jsonl", ["a"])
    monkeypatch.setattr(
        torch.cuda, "is_available", lambda: warnings.warn("The NVIDIA driver on your system is too old", stacklevel=1)
    )
    assert "Install version 580" in refused("render rows.jsonl --models pocket --out p")


def test_half_storage_halves_the_weights_and_computes_in_float32(model, monkeypatch):
    plain = load.llm(sources.find(model("qwen3")), CPU).bfloat16()
    plain.save_pretrained("half")
    monkeypatch.setattr(half_storage, "LARGE", 0), monkeypatch.setattr(half_storage, "IN_CACHE", 500)
    compact, ids = load.llm(sources.find("./half"), CPU), torch.tensor([[5, 6, 7]])
    exact = load.llm(sources.find("./half"), CPU, compact=False)
    torch.testing.assert_close(compact(ids).logits, exact(ids).logits)
    assert sum(t.nbytes for t in compact.state_dict().values()) < 0.55 * sum(
        t.nbytes for t in exact.state_dict().values()
    )
    assert load.llm(sources.find("./half"), Hardware(CPU.device, torch.float16))(ids).logits.dtype == torch.float32

    def drawn(may_round):
        pipeline = load.pipeline(sources.find_renderer(str(model("lcm"))), Hardware(CPU.device, may_round=may_round))
        return pipeline("a", generator=torch.Generator().manual_seed(0), output_type="np").images

    assert 0 < np.abs(drawn(True) - drawn(False)).mean() < 0.005


def test_the_laptop_renderer_draws_512_pixels_from_a_folder_too(model):
    shutil.copytree(model("lcm"), "lcm")
    config = Path("lcm/unet/config.json")
    config.write_text(config.read_text().replace('"sample_size": 8', '"sample_size": 96'))
    assert load.pipeline(sources.find_renderer("./lcm"), CPU).unet.config.sample_size == 64


def test_room_is_checked_before_the_work(model, monkeypatch):
    write_rows("rows.jsonl", [{"text": "a", "references": ["b"]}])
    command = f"features rows.jsonl --captions --renderer {model('sd')} --out t.npy"
    monkeypatch.setattr(shutil, "disk_usage", lambda _: SimpleNamespace(free=100))
    assert "GB free" in refused(command)


def test_the_disk_that_captions_need_is_said_first(model, capsys):
    write_rows("rows.jsonl", [{"text": "a", "references": [f"b{i}"]} for i in range(200)])
    run(f"features rows.jsonl --captions --renderer {model('sd')} --out t.npy")
    assert f"200 captions need {os.path.getsize('t.npy') / 1e6:.1f} MB of disk" in capsys.readouterr().out


def test_a_large_download_is_announced_and_a_gated_model_says_how_to_log_in(monkeypatch, capsys):
    files = [
        SimpleNamespace(rfilename=name, size=2 * 10**9) for name in ("a.safetensors", "a.fp16.safetensors", "a.bin")
    ]
    monkeypatch.setattr(downloads.hub(), "model_info", lambda *_, **__: SimpleNamespace(siblings=files))
    downloads.announce("no/such", "main")
    assert "downloads 2.0 GB" in capsys.readouterr().out
    error = OSError("401 Client Error")
    error.response = SimpleNamespace(status_code=401)
    with pytest.raises(Refusal, match="hf auth login"), sources.explained("gated/model", "--llm"):
        raise error


def test_openais_clips_are_found_where_open_clip_will_load_them():
    names = {name.removesuffix("-quickgelu") for name in open_clip.list_pretrained_models_by_tag("openai")}
    published = {name: open_clip.get_pretrained_cfg(f"{name}-quickgelu", "openai")["hf_hub"] for name in names}
    assert published == {name: f"{repository}/" for name, repository in presets.OPENAI_CLIPS.items()}


def test_a_recipe_asks_the_hub_once_and_any_other_command_every_time(monkeypatch):
    commits = iter("abcde")
    monkeypatch.setattr(downloads.hub(), "hf_hub_download", lambda *_: f"snapshots/{next(commits)}/model_index.json")
    found = []
    for recipe in ("", "", "first", "first", "second"):
        monkeypatch.setenv("MINDSEYE_RUN", recipe)
        found.append(sources.find_renderer("some/renderer").revision)
    assert found == ["a", "b", "c", "c", "d"]


def test_a_cached_model_opens_when_the_network_is_down():
    def loader(name, local_files_only=False):
        if not local_files_only:
            raise ConnectionError
        return f"cached {name}"

    assert load.fetched(loader, "some/model") == "cached some/model"
