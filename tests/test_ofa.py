import argparse
import shutil
from pathlib import Path

from mindseye.console import Refusal
from mindseye.models import checkpoints, load, sources
from mindseye.networks import ofa, ofa_pipeline

import parity
import pytest
import torch
from conftest import lines, pictures, refused, run, stored, write_rows
from parity import close


class Callback:
    """Lightning stored a class as a key."""


def save(path, size="small", **flags):
    torch.save(
        {"model": parity.weights(f"ofa_{size}"), "cfg": {"model": argparse.Namespace(**flags)}, "args": None}, path
    )
    return Path(path)


def save_vqgan(path, size="small"):
    torch.save(
        {"state_dict": parity.weights(f"vqgan_{size}") | {"loss.x": torch.ones(1)}, "callbacks": {Callback: {}}}, path
    )
    return Path(path)


@torch.no_grad()
def logits(model, prompts, codes, steps, cached=False):
    ids = torch.cat([torch.zeros_like(codes[:, :1]), codes[:, : steps - 1] + ofa.FIRST_CODE], 1).long()
    decoding = ofa.Decoding(model, prompts.long(), steps)
    return torch.cat([decoding(part) for part in ids.split(1 if cached else steps, 1)], 1)


def test_the_fill_rule():
    close(parity.tensor("decoder.conv_out.bias", [3]), torch.tensor([-0.0741154, 0.0489326, -0.0026603]))


def test_position_tables():
    v = parity.vectors("ofa_small")
    assert ofa.token_bucket(torch.arange(-1023, 1024)).tolist() == v["token_bucket_by_offset"].tolist()
    assert ofa.image_places(1024)[0].tolist() == v["image_position_ids"].tolist()
    assert ofa.image_places(70)[1].tolist() == v["image_bucket_70"].tolist()


@pytest.mark.parametrize("cached", [False, True])
def test_small_parity(cached):
    model, v = ofa_pipeline.read_ofa(save("ofa.pt")), parity.vectors("ofa_small")
    states, positions, _ = model.encoder(v["src_tokens"].long())
    close(states[v["src_tokens"] != 1], v["encoder_out"][v["src_tokens"] != 1])
    close(positions, v["encoder_pos"])
    ours = logits(model, v["src_tokens"], v["codes"], 1024, cached)
    close(ours[..., ::256], v["logits_strided"])
    close(ours[:, v["logit_positions"].long()], v["logits_at_positions"])
    close(ours.log_softmax(-1).gather(2, v["codes"].long()[..., None])[..., 0], v["code_logprob"])
    close(logits(model, v["long_src_tokens"], v["codes"][:1], 70, cached)[..., ::256], v["long_logits_strided"])


def test_the_two_flags_that_leave_no_trace_in_the_tensors():
    model, v = (
        ofa_pipeline.read_ofa(save("ofa.pt", disable_entangle=False, entangle_position_embedding=True)),
        parity.vectors("ofa_small"),
    )
    close(logits(model, v["src_tokens"], v["codes"], 70)[..., ::256], v["entangled_logits_strided"])
    with pytest.raises(Refusal, match="attn_scale_factor=1"):
        ofa_pipeline.read_ofa(save("other.pt", attn_scale_factor=1))


@pytest.mark.slow
def test_full_size_parity():
    model, v = ofa_pipeline.read_ofa(path := save("ofa.pt", "large")), parity.vectors("ofa_large")
    path.unlink()
    for cached in (False, True):
        close(logits(model, v["src_tokens"], v["codes"], 70, cached)[..., ::64], v["logits_strided"])
    vqgan, v = ofa_pipeline.read_vqgan(save_vqgan("last.ckpt", "large")), parity.vectors("vqgan_large")
    with torch.no_grad():
        close(ofa_pipeline.pixels(vqgan, v["codes"].long())[:, :, ::5, ::5], v["pixels_strided"])


def test_vqgan_parity():
    v = parity.vectors("vqgan_small")
    close(ofa_pipeline.pixels(ofa_pipeline.read_vqgan(save_vqgan("last.ckpt")), v["codes"].long()), v["pixels"])


@torch.no_grad()
def test_sampling_is_seeded_by_row_and_stays_in_the_top_256():
    model, prompts = ofa_pipeline.read_ofa(save("ofa.pt")).double(), parity.vectors("ofa_small")["src_tokens"].long()
    codes = ofa.sample(model, prompts, [torch.Generator().manual_seed(seed) for seed in (1, 2)]).flatten(1)
    assert torch.equal(codes[:1], ofa.sample(model, prompts[:1, :16], [torch.Generator().manual_seed(1)]).flatten(1))
    scores = logits(model, prompts, codes, 1024)
    ranks = (scores > scores.gather(2, codes[..., None])).sum(-1)
    assert 200 < ranks.max() < 256


def test_a_missing_tensor_is_named():
    tensors = parity.weights("ofa_small")
    del tensors["decoder.layers.1.encoder_attn.c_attn"]
    torch.save({"model": tensors}, "ofa.pt")
    with pytest.raises(Refusal, match=r"ofa.pt: lacks the tensor decoder.layers.1.encoder_attn.c_attn"):
        ofa_pipeline.read_ofa(Path("ofa.pt"))
    write_rows("rows.jsonl", ["a"])
    assert "image_gen_large_best.zip" in refused("render rows.jsonl --renderer ofa --out p")


def test_no_checkpoint_can_run_code():
    class Copies:
        def __reduce__(self):
            return shutil.copyfile, ("bad.pt", "copied")

    torch.save({"model": {}, "extra": Copies()}, "bad.pt")
    assert checkpoints.read(Path("bad.pt"))["model"] == {} and not Path("copied").exists()
    Path("cut.pt").write_bytes(Path("bad.pt").read_bytes()[:300])
    with pytest.raises(Refusal, match="cut.pt: cut short"):
        checkpoints.read(Path("cut.pt"))


@pytest.mark.download
def test_tokens():
    tokenizer = load.tokenizer(sources.find(ofa_pipeline.TOKENIZER, "--renderer"))
    expected = parity.vectors("ofa_small")["src_tokens"][0, :16].tolist()
    assert (
        ofa_pipeline.tokenise(tokenizer, [tokenizer.decode(expected[9:-1]).replace(" ", " \t")])[0].tolist() == expected
    )
    assert ofa_pipeline.tokenise(tokenizer, ["</s> " * 99])[0].tolist().count(2) == 1
    assert torch.equal(*ofa_pipeline.tokenise(tokenizer, ["a " * 64, "a " * 70]))


@pytest.mark.slow
@pytest.mark.download
def test_released_layout_through_render_features_and_finetune(model):
    Path("ofa/vqgan").mkdir(parents=True)
    save("ofa/image_gen_large_best.pt"), save_vqgan("ofa/vqgan/last.ckpt")
    write_rows("rows.jsonl", [{"text": text, "references": ["runs."]} for text in ("A dog", "word " * 70)])
    run(f"render rows.jsonl --renderer ofa/ --best-of 2 --clip {model('clip')} --out p")
    assert pictures("p")["1"].shape == (256, 256, 3) and [row["cut"] for row in lines("p/index.jsonl")] == [False, True]
    run(f"features p --clip {model('clip')} --out f.npy")
    run(f"finetune rows.jsonl --task activitynet --features f.npy --lm {model('gpt2')} --epochs 2 --out m")
    assert stored("m/record.json")["run"]["curves"]["contrastive"]
