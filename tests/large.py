"""The paper's models at full width and few layers, filled at random, in the layout and precision they are published in."""

import json
import shutil

import diffusers
import open_clip
import parity
import sentencepiece
import tiny
import torch
import transformers as tf
from conftest import ROOT
from diffusers.pipelines.stable_diffusion import StableDiffusionSafetyChecker

SPECIAL = {"bos_token": "</s>", "eos_token": "</s>", "unk_token": "</s>", "pad_token": "<pad>"}


def config(folder, **changes):
    return json.loads((folder / "config.json").read_text()) | changes


def save_bin(model, out, shards=1):
    """Vicuna, OPT and DeBERTa ship no safetensors."""
    model.config.save_pretrained(out)
    tensors = model.state_dict()
    names = {key: f"pytorch_model-{i % shards + 1:05}-of-{shards:05}.bin" for i, key in enumerate(tensors)}
    for name in set(names.values()):
        torch.save(
            {key: tensors[key] for key in tensors if names[key] == name},
            out / (name if shards > 1 else "pytorch_model.bin"),
        )
    if shards > 1:
        (out / "pytorch_model.bin.index.json").write_text(json.dumps({"metadata": {}, "weight_map": names}))


def save_sentencepiece(out):
    settings = {"vocab_size": 2000, "model_type": "bpe", "byte_fallback": True, "minloglevel": 2}
    sentencepiece.SentencePieceTrainer.train(
        input=ROOT / "mindseye/pocket/subjects.tsv", model_prefix=out / "tokenizer", **settings
    )
    (out / "tokenizer_config.json").write_text('{"tokenizer_class": "LlamaTokenizer", "add_bos_token": true}')


def opt_tokenizer():
    """bart-base has OPT's vocabulary."""
    return tf.GPT2Tokenizer.from_pretrained("facebook/bart-base", add_bos_token=True, **SPECIAL)


def stable_diffusion(configs, out):
    sd = configs / "stable-diffusion-v1-5"
    safety = config(sd / "safety_checker")
    for key in ("vision_config", "vision_config_dict"):
        safety[key]["num_hidden_layers"] = 1
    diffusers.StableDiffusionPipeline(
        unet=diffusers.UNet2DConditionModel.from_config(config(sd / "unet", layers_per_block=1)),
        vae=diffusers.AutoencoderKL.from_config(config(sd / "vae", layers_per_block=1)),
        text_encoder=tf.CLIPTextModel(tf.CLIPTextConfig(**config(sd / "text_encoder", num_hidden_layers=1))),
        tokenizer=tiny.clip_tokenizer(),
        scheduler=diffusers.PNDMScheduler.from_pretrained(sd / "scheduler"),
        safety_checker=StableDiffusionSafetyChecker(tf.CLIPConfig(**safety)),
        feature_extractor=tf.CLIPImageProcessor.from_pretrained(sd / "feature_extractor"),
    ).save_pretrained(out / "sd")
    shutil.copyfile(sd / "model_index.json", out / "sd/model_index.json")


def language_models(configs, out):
    for name in ("opt-6.7b", "vicuna-7b-v1.5"):
        shallow = tf.AutoConfig.from_pretrained(configs / name, num_hidden_layers=1)
        save_bin(tf.AutoModelForCausalLM.from_config(shallow, dtype=torch.float16), out / name, shards=2)
    opt_tokenizer().save_pretrained(out / "opt-6.7b")
    vicuna = out / "vicuna-7b-v1.5"  # it has only a SentencePiece model
    shutil.copyfile(configs / vicuna.name / "generation_config.json", vicuna / "generation_config.json")
    save_sentencepiece(vicuna)
    released = {key: value.bfloat16() for key, value in parity.weights("gill_released").items()}
    torch.save({"state_dict": released}, out / "pretrained_ckpt.pth.tar")


def scorers(configs, out):
    for name in ("ViT-B-32-quickgelu", "ViT-L-14-quickgelu"):
        settings = open_clip.get_model_config(name)
        settings["vision_cfg"]["layers"] = settings["text_cfg"]["layers"] = 1
        tiny.clip(out / name, settings)

    blip = config(configs / "blip2-opt-2.7b")
    for part in ("vision_config", "qformer_config", "text_config"):
        blip[part]["num_hidden_layers"] = 1
    tf.Blip2ForConditionalGeneration(tf.Blip2Config(**blip)).save_pretrained(out / "blip2")
    resize = tf.BlipImageProcessor.from_pretrained(configs / "blip2-opt-2.7b")
    tf.Blip2Processor(resize, opt_tokenizer(), num_query_tokens=32).save_pretrained(out / "blip2")

    deberta = tf.AutoConfig.from_pretrained(configs / "deberta-xlarge-mnli", num_hidden_layers=2)
    save_bin(tf.DebertaForSequenceClassification(deberta), out / "deberta")
    names = {"cls_token": "<s>", "sep_token": "</s>", "mask_token": "<mask>", **SPECIAL}
    tf.DebertaTokenizer.from_pretrained("facebook/bart-base", **names).save_pretrained(out / "deberta")

    sizes = {"hidden_size": 1024, "num_attention_heads": 16, "intermediate_size": 4096, "num_hidden_layers": 2}
    tf.RobertaForMaskedLM(tf.AutoConfig.from_pretrained("FacebookAI/roberta-base", **sizes)).save_pretrained(
        out / "roberta"
    )
    tf.AutoTokenizer.from_pretrained("FacebookAI/roberta-base").save_pretrained(out / "roberta")
