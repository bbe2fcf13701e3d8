"""A model hub on loopback, which has tiny random models under the presets' names, laid out as the real ones are."""

import hashlib
import json
import re
import shutil
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import unquote, urlsplit

from mindseye import pocket

import diffusers
import large
import timm
import tiny
import torch
import transformers as tf
from safetensors.torch import save_model

SD, LCM = "stable-diffusion-v1-5/stable-diffusion-v1-5", "SimianLuo/LCM_Dreamshaper_v7"
VICUNA, OPT, QWEN = "lmsys/vicuna-7b-v1.5", "facebook/opt-6.7b", "Qwen/Qwen3-1.7B"
BLIP, BLIP2 = "Salesforce/blip-image-captioning-base", "Salesforce/blip2-opt-2.7b"
CLIP_B, CLIP_L = "timm/vit_base_patch32_clip_224.openai", "timm/vit_large_patch14_clip_224.openai"
DEBERTA, DISTILBERT = "microsoft/deberta-xlarge-mnli", "distilbert/distilbert-base-uncased"
ROBERTA, ROBERTA_LARGE = "FacebookAI/roberta-base", "FacebookAI/roberta-large"
MPNET, MINILM = "sentence-transformers/all-mpnet-base-v2", "sentence-transformers/all-MiniLM-L6-v2"
GPT2, DISTILGPT2, BART = "openai-community/gpt2", "distilbert/distilgpt2", "facebook/bart-base"
SMOLLM, RESNET, HALF_ONLY = "HuggingFaceTB/SmolLM2-135M-Instruct", "timm/resnet18.a1_in1k", "someone/half-only"

DATE = "2024-01-01T00:00:00.000Z"

# Other formats of the same weights. Nothing should ask for these, and they hold nothing.
UNWANTED = {
    SD: [
        *(f"v1-5-pruned{kind}" for kind in (".ckpt", ".safetensors", "-emaonly.ckpt", "-emaonly.safetensors")),
        *(f"{part}/diffusion_pytorch_model{kind}.bin" for part in ("unet", "vae") for kind in ("", ".fp16")),
        *(f"{part}/pytorch_model{kind}.bin" for part in ("text_encoder", "safety_checker") for kind in ("", ".fp16")),
        *(f"unet/diffusion_pytorch_model.non_ema.{ending}" for ending in ("bin", "safetensors")),
    ],
    LCM: ["LCM_Dreamshaper_v7_4k.safetensors", "lcm_pipeline.py", "unet/model.onnx", "unet/model.onnx_data"],
    OPT: ["flax_model-00001-of-00002.msgpack", "tf_model-00001-of-00002.h5"],
    BLIP: ["tf_model.h5"],
    BLIP2: ["pytorch_model-00001-of-00002.bin"],
    MPNET: ["pytorch_model.bin", "onnx/model.onnx", "openvino/openvino_model.bin"],
    GPT2: ["pytorch_model.bin", "tf_model.h5", "onnx/decoder_model.onnx"],
    CLIP_B: ["open_clip_pytorch_model.bin", "pytorch_model.bin"],
    CLIP_L: ["open_clip_pytorch_model.bin", "pytorch_model.bin"],
}


def save_again(folder, kind, dtype, as_bin=False):
    """In two shards."""
    model = kind.from_pretrained(folder, dtype=dtype)
    (folder / "model.safetensors").unlink()
    if as_bin:
        large.save_bin(model, folder, shards=2)
    else:
        model.save_pretrained(folder, max_shard_size=sum(weight.nbytes for weight in model.parameters()) * 2 // 3)


def encoders(root):
    """BERTScore knows each by its depth, so that is the real one."""
    narrow = {"hidden_size": 16, "num_attention_heads": 2, "intermediate_size": 16, **tiny.IDS}
    roberta = narrow | {"max_position_embeddings": 1024}
    models = {
        DEBERTA: tf.DebertaForSequenceClassification(tf.DebertaConfig(**narrow, num_hidden_layers=48)),
        ROBERTA: tf.RobertaForMaskedLM(tf.RobertaConfig(**roberta, num_hidden_layers=12)),
        ROBERTA_LARGE: tf.RobertaForMaskedLM(tf.RobertaConfig(**roberta, num_hidden_layers=24)),
        DISTILBERT: tf.DistilBertForMaskedLM(tf.DistilBertConfig(dim=16, n_heads=2, hidden_dim=16, **tiny.IDS)),
        MPNET: tf.MPNetModel(tf.MPNetConfig(**narrow, num_hidden_layers=1)),
        MINILM: tf.BertModel(tf.BertConfig(**narrow | {"hidden_size": 384}, num_hidden_layers=1)),
    }
    for name, model in models.items():
        (large.save_bin if name == DEBERTA else type(model).save_pretrained)(model, root / name)
        tiny.byte_tokenizer(tf.RobertaTokenizer, mask_token="<pad>").save_pretrained(root / name)


def publish(root):
    kinds = {SD: "lcm", LCM: "lcm", OPT: "opt", QWEN: "qwen3", SMOLLM: "qwen3", GPT2: "gpt2", DISTILGPT2: "gpt2"}
    for name, kind in (kinds | {BART: "bart", BLIP: "blip", CLIP_B: "clip", CLIP_L: "clip"}).items():
        (root / name).parent.mkdir(parents=True, exist_ok=True)
        tiny.pipeline(root / SD, checker=2) if name == SD else tiny.build(root / name, kind)
    half = diffusers.DiffusionPipeline.from_pretrained(root / SD, dtype=torch.float16)
    for name in (SD, HALF_ONLY):
        half.save_pretrained(root / name, variant="fp16")

    large.save_bin(tf.LlamaForCausalLM(tf.LlamaConfig(**tiny.SMALL, vocab_size=2000, intermediate_size=48, dtype="float16")).half(), root / VICUNA, shards=2)  # fmt: skip
    large.save_sentencepiece(root / VICUNA)
    shutil.copytree(pocket.FOLDER / "blip2", root / BLIP2)
    save_again(root / OPT, tf.AutoModelForCausalLM, torch.float16, as_bin=True)
    save_again(root / QWEN, tf.AutoModelForCausalLM, torch.bfloat16)
    save_again(root / BLIP2, tf.AutoModelForImageTextToText, torch.float32)
    large.save_bin(tf.AutoModelForImageTextToText.from_pretrained(root / BLIP), root / BLIP)
    (root / BLIP / "model.safetensors").unlink()
    encoders(root)
    (root / RESNET).mkdir()
    save_model(timm.create_model("resnet18"), str(root / RESNET / "model.safetensors"))
    for name, files in UNWANTED.items():
        for file in files:
            (root / name / file).parent.mkdir(exist_ok=True)
            (root / name / file).write_text(f"unwanted: {file}")


class Hub(ThreadingHTTPServer):
    """`sent` has the name and the file of each download. `requests` has, by name, each pull request's author, parent and files."""

    def __init__(self, root):
        super().__init__(("127.0.0.1", 0), Handler)
        self.root, self.sent, self.requests, self.is_down = root, [], {}, False
        threading.Thread(target=self.serve_forever, args=[0.01], daemon=True).start()


class Handler(BaseHTTPRequestHandler):
    def do_GET(self):
        path = unquote(urlsplit(self.path).path)
        asked = re.fullmatch(r"(?:/api/models)?/([^/]+/[^/]+)(?:/(\w+)/?(refs/pr/\d+|[^/]*)/?(.*))?", path)
        if self.server.is_down:
            return None  # the connection just drops
        if not asked or not (folder := self.server.root / asked[1]).is_dir():
            return self.reply(401, {"X-Error-Code": "RepoNotFound"})
        name, kind, revision, inside = asked.groups("")
        commit = {"X-Repo-Commit": sha(name.encode())}
        requests = list(enumerate(self.server.requests.get(name, []), start=1))
        if kind == "discussions":
            common = {"title": "Adding `safetensors` variant of this model", "status": "open", "isPullRequest": True, "createdAt": DATE, "repo": {"name": name, "type": "model"}}  # fmt: skip
            found = [common | {"num": number, "author": {"name": author}} for number, (author, _, _) in requests]
            return self.reply(200, {}, json.dumps({"discussions": found, "count": len(found), "start": 0}).encode())
        for number, (_, parent, files) in requests:
            if revision in (f"refs/pr/{number}", own := sha(f"{name} {number}".encode())):
                folder, commit, history = files, {"X-Repo-Commit": own}, [own, parent]
        if kind == "commits":
            found = [{"id": id, "authors": [], "date": DATE, "title": "", "message": ""} for id in history]
            return self.reply(200, {}, json.dumps(found).encode())
        if not (folder / inside).exists():
            return self.reply(404, commit | {"X-Error-Code": "EntryNotFound"})
        if kind == "resolve":
            content = (folder / inside).read_bytes()
            if self.command == "GET":
                self.server.sent.append((name, inside))
            return self.reply(200, commit | {"ETag": f'"{sha(content)}"'}, content)
        files = {str(file.relative_to(folder)): file for file in (folder / inside).rglob("*") if file.is_file()}
        if kind == "tree":
            body = [{"type": "file", "path": path, "size": file.stat().st_size, "oid": sha(file.read_bytes())} for path, file in files.items()]  # fmt: skip
        else:
            siblings = [{"rfilename": path, "size": file.stat().st_size} for path, file in files.items()]
            body = {"id": name, "sha": commit["X-Repo-Commit"], "siblings": siblings}
        return self.reply(200, {}, json.dumps(body).encode())

    do_HEAD = do_GET

    def reply(self, status, headers, content=b""):
        self.send_response(status)
        for header in (headers | {"Content-Length": len(content)}).items():
            self.send_header(*header)
        self.end_headers()
        if self.command == "GET":
            self.wfile.write(content)

    def log_message(self, *_):
        pass


def sha(content):
    return hashlib.sha1(content).hexdigest()
