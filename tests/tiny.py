"""Tiny random models of the real classes, saved in the real layouts. Their tokenizers read a byte at a time."""

import json

import diffusers
import open_clip
import torch
import transformers as tf
from safetensors.torch import save_model
from tokenizers.pre_tokenizers import ByteLevel

ALPHABET = sorted(ByteLevel.alphabet())
TEMPLATE = (
    "{% for m in messages %}<s>{{ m.role }}\n{{ m.content }}</s>\n{% endfor %}<s>assistant\n"
    "{% if enable_thinking is false %}<think></think>{% endif %}"
)


def byte_tokenizer(kind=tf.GPT2Tokenizer, **settings):
    vocab = {token: i for i, token in enumerate([*ALPHABET, "<s>", "<pad>", "</s>"])}  # "!" is 0, as in GPT-2
    names = {"bos_token": "<s>", "eos_token": "</s>", "unk_token": "</s>"}
    return kind(vocab=vocab, merges=[], **names | settings)


IDS = {"vocab_size": 264, "bos_token_id": 256, "pad_token_id": 257, "eos_token_id": 258}
SMALL = {"hidden_size": 32, "num_hidden_layers": 2, "num_attention_heads": 4}
LLAMA = SMALL | IDS | {"intermediate_size": 48, "num_key_value_heads": 2, "max_position_embeddings": 4096}


WIDE = {"initializer_range": 0.2}
HYBRID = {"linear_key_head_dim": 8, "linear_value_head_dim": 8, "linear_num_key_heads": 2, "linear_num_value_heads": 4}
VISION = SMALL | {"intermediate_size": 48, "image_size": 16, "patch_size": 8}
GEMMA = LLAMA | WIDE | {"head_dim": 8, "sliding_window": 6, "layer_types": ["sliding_attention", "full_attention"]}
UNUSUAL = {  # a sliding window, recurrent layers, a vision tower, or no table of positions
    "mistral": lambda: tf.MistralForCausalLM(tf.MistralConfig(**LLAMA, **WIDE, sliding_window=6)),
    "gemma3": lambda: tf.Gemma3ForConditionalGeneration(tf.Gemma3Config(text_config=GEMMA, vision_config=VISION, mm_tokens_per_image=4, image_token_index=263)),
    "qwen35": lambda: tf.Qwen3_5ForCausalLM(tf.Qwen3_5TextConfig(**LLAMA, **WIDE, **HYBRID, head_dim=8, layer_types=["linear_attention", "full_attention"])),
    "lfm2": lambda: tf.Lfm2ForCausalLM(tf.Lfm2Config(**LLAMA, **WIDE, layer_types=["conv", "full_attention"])),
    "bloom": lambda: tf.BloomForCausalLM(tf.BloomConfig(**SMALL, **IDS, **WIDE)),
}  # fmt: skip


def language_model(out, family):
    tokenizer = byte_tokenizer()
    if family == "gpt2":
        model = tf.GPT2LMHeadModel(tf.GPT2Config(**SMALL, **IDS, initializer_range=0.1))
    elif family == "opt":
        model = tf.OPTForCausalLM(tf.OPTConfig(**SMALL, **IDS, ffn_dim=48, word_embed_proj_dim=32, init_std=0.2))
        tokenizer = byte_tokenizer(add_bos_token=True, pad_token="<pad>")
    elif family == "llama":  # untied embeddings, no pad token, and a tokenizer that pads left
        model = tf.LlamaForCausalLM(tf.LlamaConfig(**LLAMA, tie_word_embeddings=False, initializer_range=0.2))
        tokenizer = byte_tokenizer(add_bos_token=True, padding_side="left")
    elif family == "qwen3":
        model = tf.Qwen3ForCausalLM(tf.Qwen3Config(**LLAMA, head_dim=8, initializer_range=0.2))
        model.generation_config.update(do_sample=True, temperature=0.6)
        tokenizer.chat_template = TEMPLATE
    elif family in UNUSUAL:
        model = UNUSUAL[family]()
    elif family == "bart":
        sides = {
            f"{side}_{key}": n
            for side in ("encoder", "decoder")
            for key, n in (("layers", 2), ("attention_heads", 4), ("ffn_dim", 48))
        }
        model = tf.BartForConditionalGeneration(
            tf.BartConfig(
                d_model=32, decoder_start_token_id=258, init_std=0.1, forced_eos_token_id=None, **sides, **IDS
            )
        )
        model.generation_config.update(num_beams=4, no_repeat_ngram_size=1, early_stopping=True)  # hidden defaults
        tokenizer = byte_tokenizer(tf.RobertaTokenizer, mask_token="<pad>")
    elif family == "t5":
        model = tf.T5ForConditionalGeneration(
            tf.T5Config(
                d_model=32,
                d_kv=8,
                d_ff=48,
                num_layers=2,
                num_heads=4,
                decoder_start_token_id=257,
                dropout_rate=0,
                **IDS,
            )
        )
        tokenizer = byte_tokenizer(add_eos_token=True, pad_token="<pad>")
    else:  # like deberta-xlarge-mnli's, this tokenizer states no length limit
        model = tf.DebertaModel(tf.DebertaConfig(**SMALL, **IDS, intermediate_size=48))
        tokenizer = byte_tokenizer(tf.RobertaTokenizer, mask_token="<pad>")
    model.save_pretrained(out)
    tokenizer.save_pretrained(out)


CLIP_TEXT = SMALL | {"intermediate_size": 48, "vocab_size": 514, "bos_token_id": 512, "eos_token_id": 513}


def clip_tokenizer():
    tokens = [*ALPHABET, *(c + "</w>" for c in ALPHABET), "<|startoftext|>", "<|endoftext|>"]
    return tf.CLIPTokenizer(vocab={token: i for i, token in enumerate(tokens)}, merges=[], model_max_length=77)


def pipeline(out, lcm=False, checker=None):
    """`checker` is the cosine above which the safety checker blanks a picture."""
    unet = diffusers.UNet2DConditionModel(
        sample_size=8, block_out_channels=(16, 32), layers_per_block=1, norm_num_groups=8, attention_head_dim=4,
        cross_attention_dim=32, down_block_types=("DownBlock2D", "CrossAttnDownBlock2D"),
        up_block_types=("CrossAttnUpBlock2D", "UpBlock2D"), time_cond_proj_dim=8 if lcm else None,
    )  # fmt: skip
    vae = diffusers.AutoencoderKL(
        block_out_channels=(8, 16), norm_num_groups=8, down_block_types=("DownEncoderBlock2D",) * 2,
        up_block_types=("UpDecoderBlock2D",) * 2,
    )  # fmt: skip
    safety = {"safety_checker": None, "feature_extractor": None, "requires_safety_checker": False}
    if checker is not None:
        vision = SMALL | {"intermediate_size": 48, "image_size": 16, "patch_size": 8}
        model = diffusers.pipelines.stable_diffusion.StableDiffusionSafetyChecker(tf.CLIPConfig(vision_config=vision))
        model.concept_embeds_weights.data.fill_(checker)
        safety = {"safety_checker": model, "feature_extractor": tf.CLIPImageProcessor(size=16, crop_size=16)}
    kind = diffusers.LatentConsistencyModelPipeline if lcm else diffusers.StableDiffusionPipeline
    scheduler = diffusers.LCMScheduler() if lcm else diffusers.PNDMScheduler(skip_prk_steps=True, steps_offset=1)
    encoder = tf.CLIPTextModel(tf.CLIPTextConfig(**CLIP_TEXT))
    kind(
        vae=vae, text_encoder=encoder, tokenizer=clip_tokenizer(), unet=unet, scheduler=scheduler, **safety
    ).save_pretrained(out)


def flow_pipeline(out, kind):
    """The newer families, with a transformer where the UNet was."""
    vae = diffusers.AutoencoderKL(
        block_out_channels=(8,) * 4, norm_num_groups=8, down_block_types=("DownEncoderBlock2D",) * 4,
        up_block_types=("UpDecoderBlock2D",) * 4, shift_factor=0.1,
    )  # fmt: skip
    parts = {"vae": vae, "scheduler": diffusers.FlowMatchEulerDiscreteScheduler()}
    text = tf.CLIPTextConfig(**CLIP_TEXT, projection_dim=16)
    t5 = tf.T5EncoderModel(tf.T5Config(d_model=64, d_kv=8, d_ff=48, num_layers=1, num_heads=4, **IDS))
    t5_tokenizer = tf.T5Tokenizer(vocab=[(token, 0.0) for token in ["<pad>", "</s>", "<unk>", "▁", *"abcdog"]])
    sizes = {"num_layers": 1, "attention_head_dim": 16, "num_attention_heads": 2, "joint_attention_dim": 64}
    if kind == "flux":
        transformer = diffusers.FluxTransformer2DModel(
            **sizes, in_channels=16, num_single_layers=1, pooled_projection_dim=32, axes_dims_rope=(4, 6, 6)
        )
        parts |= {"text_encoder": tf.CLIPTextModel(text), "tokenizer": clip_tokenizer()}
        whole = diffusers.FluxPipeline(**parts, text_encoder_2=t5, tokenizer_2=t5_tokenizer, transformer=transformer)
    elif kind == "sd3":
        transformer = diffusers.SD3Transformer2DModel(
            **sizes, sample_size=4, in_channels=4, out_channels=4, caption_projection_dim=32, pooled_projection_dim=32
        )
        for n in ("", "_2"):
            parts |= {f"text_encoder{n}": tf.CLIPTextModelWithProjection(text), f"tokenizer{n}": clip_tokenizer()}
        parts |= {"text_encoder_3": t5, "tokenizer_3": t5_tokenizer}
        whole = diffusers.StableDiffusion3Pipeline(**parts, transformer=transformer)
    else:
        transformer = diffusers.ZImageTransformer2DModel(
            in_channels=4, dim=32, n_layers=1, n_refiner_layers=1, n_heads=2, n_kv_heads=2, cap_feat_dim=32, axes_dims=[8, 4, 4]
        )  # fmt: skip
        transformer.x_pad_token.data.zero_(), transformer.cap_pad_token.data.zero_()
        parts |= {"text_encoder": tf.Qwen3Model(tf.Qwen3Config(**LLAMA, head_dim=8)), "transformer": transformer}
        whole = diffusers.ZImagePipeline(**parts, tokenizer=byte_tokenizer(pad_token="<pad>", chat_template=TEMPLATE))
    whole.save_pretrained(out)


CLIP = {
    "embed_dim": 16,
    "vision_cfg": {"image_size": 32, "layers": 1, "width": 32, "head_width": 16, "patch_size": 8},
    "text_cfg": {"context_length": 77, "vocab_size": 49408, "width": 16, "heads": 2, "layers": 1},
}


def clip(out, config=CLIP):
    out.mkdir()
    (out / "open_clip_config.json").write_text(json.dumps({"model_cfg": config}))
    save_model(open_clip.CLIP(**config), str(out / "open_clip_model.safetensors"))


def blip(out):
    """The laptop preset's captioner."""
    words = ["[PAD]", "[UNK]", "[CLS]", "[SEP]", "[MASK]", "a", "dog", "cat", "on", "grass"]
    small = SMALL | {"intermediate_size": 48}
    text = small | {
        "vocab_size": 10,
        "bos_token_id": 2,
        "sep_token_id": 3,
        "eos_token_id": 3,
        "encoder_hidden_size": 32,
    }
    tf.BlipForConditionalGeneration(
        tf.BlipConfig(text_config=text, vision_config=small | {"image_size": 32})
    ).save_pretrained(out)
    tokenizer = tf.BertTokenizer(vocab={word: i for i, word in enumerate(words)})
    tf.BlipProcessor(tf.BlipImageProcessor(size={"height": 32, "width": 32}), tokenizer).save_pretrained(out)


def build(out, name):
    """`name` is a kind of model; `kind-2` is another of that kind, with other weights."""
    kind = name.partition("-")[0]
    torch.manual_seed(len(name))
    if kind in ("sd", "lcm", "prudish"):
        pipeline(out, lcm=kind == "lcm", checker={"prudish": -2, "lcm": 2}.get(kind))
    elif kind in ("flux", "sd3", "zimage"):
        flow_pipeline(out, kind)
    elif kind in ("clip", "blip"):
        {"clip": clip, "blip": blip}[kind](out)
    else:
        language_model(out, kind)
