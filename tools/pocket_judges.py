"""Train the pocket models that look at pictures: CLIP's projection, and a tiny BLIP-2."""

from mindseye import pocket
from mindseye.pocket.assemble import clip_towers

import timm
import torch
import torch.nn.functional as F
from pocket_fit import fit, glyph_pixels
from safetensors.torch import save_file
from timm.data import IMAGENET_DEFAULT_MEAN, IMAGENET_DEFAULT_STD, ImageNetInfo
from torch import Tensor
from torchvision.transforms import v2
from tqdm import trange
from transformers import (
    AutoTokenizer,
    Blip2Config,
    Blip2ForConditionalGeneration,
    Blip2Processor,
    BlipImageProcessor,
    GPT2Tokenizer,
)


def roughen(pixels: Tensor) -> Tensor:
    """The renderer's pictures are a little softer and noisier than the glyphs that it learnt."""
    blurred = F.avg_pool2d(pixels, 3, stride=1, padding=1, count_include_pad=False)
    amounts = torch.rand(2, len(pixels), 1, 1, 1)
    stains = F.interpolate(torch.randn(len(pixels), 3, 8, 8), pocket.SIZE, mode="bilinear")
    return (pixels.lerp(blurred, amounts[0]) + amounts[1] * (0.1 * stains + 0.03 * torch.randn_like(pixels))).clamp(
        -1, 1
    )


def train_clip(steps: int = 1000) -> None:
    model, subjects, glyphs = clip_towers().requires_grad_(False), pocket.subjects(), glyph_pixels()
    tokenizer = AutoTokenizer.from_pretrained(pocket.TEXT_TOWER)
    trunk, head = model.get_submodule("visual.trunk"), model.get_submodule("visual.head")

    def read(texts: list[str]) -> Tensor:
        return F.normalize(model.get_submodule("text")(tokenizer(texts, padding=True, return_tensors="pt").input_ids))

    def see(pixels: Tensor) -> Tensor:
        large = F.interpolate(pixels / 2 + 0.5, 160, mode="bicubic").clamp(0, 1)
        return trunk(v2.functional.normalize(large, list(IMAGENET_DEFAULT_MEAN), list(IMAGENET_DEFAULT_STD)))

    seen = torch.stack([see(roughen(glyphs) if view else glyphs) for view in trange(6, desc="views")])
    said = torch.stack([read([s.name, f"a picture of {s.name}", *s.sentences]) for s in subjects], dim=1)
    # No photographs are at hand. But each row of the ResNet's own classifier is the direction in which photographs
    # of that class lie. Mapping those to the classes' names keeps the projection meaningful beyond pictograms.
    classes = timm.create_model(pocket.IMAGE_TOWER, pretrained=True).get_parameter("fc.weight").detach()
    names = read([ImageNetInfo().index_to_description(i) for i in range(len(classes))])
    classes, names = classes - classes.mean(0), names - names.mean(0)
    everyone = torch.arange(len(subjects))

    def loss() -> Tensor:
        pictures = head(seen[torch.randint(len(seen), everyone.shape), everyone])  # (subjects, 384)
        logits = 20 * F.normalize(pictures) @ said[torch.randint(len(said), everyone.shape), everyone].T
        contrastive = (F.cross_entropy(logits, everyone) + F.cross_entropy(logits.T, everyone)) / 2
        return contrastive - 10 * F.cosine_similarity(classes @ head.get_parameter("proj.weight").T, names).mean()

    fit("clip", head.requires_grad_().parameters(), loss, steps, 2e-3)
    scale = 10 / head(seen).norm(dim=-1).mean()  # about the length of OpenAI's features
    weights = {key: (scale * value).detach().half() for key, value in head.state_dict().items()}
    save_file(weights, pocket.FOLDER / "clip" / "projection.safetensors")


def train_blip2(steps: int = 2000) -> None:
    captions, glyphs = [f"a picture of {subject.name}" for subject in pocket.subjects()], glyph_pixels()
    blank = GPT2Tokenizer(bos_token="</s>", eos_token="</s>", unk_token="</s>", pad_token="<pad>", add_bos_token=True)
    tokenizer = blank.train_new_from_iterator([captions], vocab_size=1200)
    resize = BlipImageProcessor(size={"height": 64, "width": 64}, image_mean=[0.5] * 3, image_std=[0.5] * 3)
    processor = Blip2Processor(resize, tokenizer, num_query_tokens=4)
    image, begin, end, pad = tokenizer.convert_tokens_to_ids(["<image>", "</s>", "</s>", "<pad>"])
    small = {"hidden_size": 96, "num_hidden_layers": 1, "num_attention_heads": 4}
    ids = {"bos_token_id": begin, "eos_token_id": end, "pad_token_id": pad, "vocab_size": len(tokenizer)}
    model = Blip2ForConditionalGeneration(
        Blip2Config(
            vision_config=small
            | {"intermediate_size": 192, "image_size": 64, "patch_size": 16, "initializer_range": 0.02},
            qformer_config=small | {"intermediate_size": 192, "vocab_size": 2},
            text_config=small
            | ids
            | {
                "model_type": "opt",
                "num_hidden_layers": 2,
                "ffn_dim": 192,
                "word_embed_proj_dim": 96,
                "max_position_embeddings": 64,
            },
            num_query_tokens=4,
            image_token_index=image,
        )
    ).eval()  # no dropout: roughen() is noise enough
    torch.nn.init.normal_(model.query_tokens)
    words = [
        [image] * 4 + [begin, *caption, end] for caption in tokenizer(captions, add_special_tokens=False).input_ids
    ]
    tokens = torch.nn.utils.rnn.pad_sequence([torch.tensor(w) for w in words], batch_first=True, padding_value=pad)

    def loss() -> Tensor:
        i = torch.randint(len(glyphs), (64,))
        logits = model(pixel_values=roughen(glyphs[i]), input_ids=tokens[i]).logits
        return F.cross_entropy(logits[:, 4:-1].flatten(0, 1).float(), tokens[i, 5:].flatten(), ignore_index=pad)

    fit("blip2", model.parameters(), loss, steps, 1e-3)
    model.half().save_pretrained(pocket.FOLDER / "blip2")
    processor.save_pretrained(pocket.FOLDER / "blip2")
