"""Train the pocket renderer: Stable Diffusion's three parts, small, on one pictogram a subject."""

import random
from pathlib import Path

from mindseye import pocket
from mindseye.models import hardware
from mindseye.pocket.assemble import TOKENS

import numpy as np
import torch
import torch.nn.functional as F
from diffusers import AutoencoderKL, DDIMScheduler, UNet2DConditionModel
from PIL import Image, ImageDraw, ImageFont
from pocket_fit import fit, glyph_pixels
from torch import Tensor
from tqdm import trange
from transformers import AutoModel, AutoTokenizer

OUT = pocket.FOLDER / "diffusion"
LATENT = 16  # channels of the 8 x 8 latent
FRAMES = (
    "{}", "a {}", "A photograph of the {}.", "A close view of {}", "The {} in 1932",
    "{} near the village, seen at dusk", "The history of {} in the region", "She told them all about the {}.",
    "An old drawing that shows {}", "The best known {} of the north", "They waited a long time for the {}.",
    "Watercolour, {}",
)  # fmt: skip


def draw_glyphs(font_file: Path) -> None:
    font = ImageFont.truetype(font_file, 109)  # the only size that the font holds
    strip = []
    for subject in pocket.subjects():
        canvas = Image.new("RGB", (144, 144), "white")
        ImageDraw.Draw(canvas).text((72, 72), subject.glyph, font=font, anchor="mm", embedded_color=True)
        strip.append(np.array(canvas.resize((pocket.SIZE, pocket.SIZE), Image.Resampling.LANCZOS)))
    Image.fromarray(np.concatenate(strip)).save(pocket.FOLDER / "glyphs.png", optimize=True)


def train_vae(steps: int = 3000) -> None:
    pixels = glyph_pixels()
    vae = AutoencoderKL(
        down_block_types=("DownEncoderBlock2D",) * 4,
        up_block_types=("UpDecoderBlock2D",) * 4,
        block_out_channels=(16, 24, 48, 64),
        latent_channels=LATENT,
        norm_num_groups=8,
        sample_size=pocket.SIZE,
        mid_block_add_attention=False,
    ).to(memory_format=torch.channels_last)

    def loss() -> Tensor:
        x = pixels[torch.randint(len(pixels), (16,))]
        z = vae.encode(x).latent_dist.mode()
        z = z + 0.2 * torch.rand(len(z), 1, 1, 1) * z.std() * torch.randn_like(z)  # forgive the UNet's small errors
        y = vae.decode(z).sample.float()
        return F.l1_loss(y, x) + 2 * F.mse_loss(y, x)

    fit("vae", vae.parameters(), loss, steps, 2e-3)
    with torch.no_grad():
        vae.register_to_config(scaling_factor=1 / vae.encode(pixels).latent_dist.mode().std().item())
    vae.to(torch.float16, memory_format=torch.contiguous_format).save_pretrained(OUT / "vae")


def encode(texts: list[str]) -> tuple[Tensor, Tensor]:
    """The frozen text encoder's states (texts, TOKENS, 384), and each text's unit mean over its words."""
    tokenizer = AutoTokenizer.from_pretrained(pocket.TEXT_TOWER)
    encoder = AutoModel.from_pretrained(pocket.TEXT_TOWER, dtype=hardware.choose("cpu", "auto").dtype)
    states, means = [], []
    for start in trange(0, len(texts), 128, desc="sentences", mininterval=10):
        batch = tokenizer(
            texts[start : start + 128], padding="max_length", max_length=TOKENS, truncation=True, return_tensors="pt"
        )
        with torch.no_grad():
            states.append(encoder(**batch).last_hidden_state)
        means.append(F.normalize((states[-1].float() * batch.attention_mask[..., None]).sum(1)))
    return torch.cat(states), torch.cat(means)


def prompts(wordnet: Path) -> tuple[Tensor, Tensor]:
    """States of many prompts, and the subject of each, or -1 where none is near."""
    texts, labels = [], []
    for label, subject in enumerate(pocket.subjects()):
        words = [subject.name, *subject.cues]
        own = [*words, *subject.sentences * 3, *(frame.format(subject.name) for frame in FRAMES)]
        own += [random.choice(FRAMES).format(word) for word in words]
        own += [random.choice(FRAMES).format(" and ".join(random.sample(words, 2))) for _ in range(12)]
        texts += own
        labels += [label] * len(own)
    states, means = encode(texts)
    known = torch.tensor(labels)
    centres = F.normalize(torch.zeros(max(labels) + 1, 384).index_add_(0, known, means - means.mean(0)))

    # WordNet's definitions and examples carry the model to words and turns of phrase that the list lacks.
    glosses = []
    for line in (wordnet / "data.noun").read_text().splitlines() + (wordnet / "data.verb").read_text().splitlines():
        if " | " in line and line.split()[1] not in ("14", "18", "20", "23"):  # mostly taxa, biographies and units
            glosses.append(f"{line.split()[4].replace('_', ' ')}, {line.split(' | ')[1].split(';')[0].strip()}")
            glosses += [example for example in line.split('"')[1::2] if len(example.split()) > 4]
    more, more_means = encode(random.sample(glosses, 50_000))
    nearness, nearest = (F.normalize(more_means - more_means.mean(0)) @ centres.T).max(1)
    return torch.cat([states, more]), torch.cat([known, nearest.where(nearness > 0.35, -1)])


def new_unet() -> UNet2DConditionModel:
    return UNet2DConditionModel(
        sample_size=8,
        in_channels=LATENT,
        out_channels=LATENT,
        block_out_channels=(64, 128),
        down_block_types=("DownBlock2D",) * 2,
        up_block_types=("UpBlock2D",) * 2,
        layers_per_block=1,
        norm_num_groups=8,
        attention_head_dim=4,
        cross_attention_dim=384,
        addition_embed_type="text",  # the prompt is also pooled to one vector and added to the time's
        addition_embed_type_num_heads=4,
        time_embedding_dim=320,  # a unit a subject, and the rest for the time
        resnet_time_scale_shift="scale_shift",
    )


def train_reader(unet: UNet2DConditionModel, states: Tensor, labels: Tensor, steps: int = 600) -> Tensor:
    """Teach the UNet's pooled prompt to light up one unit a subject. Returns the subject it reads in each prompt.

    The diffusion loss could teach this too, but at a hundred times the cost a sentence.
    """
    reader, count = unet.add_embedding, int(labels.max()) + 1
    reader.norm2.requires_grad_(False)
    with torch.no_grad():  # begin as a plain mean over the tokens, which already generalises well
        reader.pool.q_proj.weight.zero_()
        reader.pool.v_proj.weight.copy_(torch.eye(384))
    chances = (labels >= 0).float()

    def loss() -> Tensor:
        i = chances.multinomial(256, replacement=True)
        noisy = states[i].float() + 0.25 * torch.randn(len(i), 1, 384)  # so that it cannot learn them by heart
        return F.cross_entropy(2.5 * reader(noisy)[:, :count].float(), labels[i])

    fit("reader", reader.parameters(), loss, steps, 1e-3)
    reader.requires_grad_(False)
    # A SiLU follows. Shifted down, only the strongest units pass it, and the spare units carry the time alone.
    reader.norm2.weight[:count], reader.norm2.bias[:count] = 3, -8
    reader.norm2.weight[count:] = 0
    return torch.cat([reader(batch.float())[:, :count].argmax(1) for batch in states.split(1024)])


def train_unet(unet: UNet2DConditionModel, states: Tensor, subjects: Tensor, steps: int = 4000) -> None:
    scheduler = DDIMScheduler(
        beta_schedule="squaredcos_cap_v2",
        prediction_type="sample",
        timestep_spacing="trailing",
        clip_sample=False,
        steps_offset=1,
    )
    vae = AutoencoderKL.from_pretrained(OUT / "vae")
    with torch.no_grad():
        latents = vae.encode(glyph_pixels()).latent_dist.mode() * vae.config.scaling_factor  # (subjects, LATENT, 8, 8)
    empty, _ = encode([""])
    chances = 1 / subjects.bincount()[subjects]  # every subject equally often

    def loss() -> Tensor:
        i = chances.multinomial(64, replacement=True)
        prompt = torch.where(torch.rand(len(i), 1, 1) < 0.07, empty, states[i]).float()  # for guidance
        clean = latents[subjects[i]]
        # Mostly high noise: only there does the picture say too little, so that the prompt must be read.
        t = (1000 * (1 - torch.rand(len(i)) ** 3)).long().clamp(max=999)
        noisy = scheduler.add_noise(clean, torch.randn_like(clean), t)
        # L1 seeks the median, so a doubtful prompt gives one subject and not a blur of several.
        return F.l1_loss(unet(noisy, t, prompt).sample.float(), clean)

    fit("unet", unet.to(memory_format=torch.channels_last).parameters(), loss, steps, 1.5e-3)
    unet.to(torch.float16, memory_format=torch.contiguous_format).save_pretrained(OUT / "unet")
    scheduler.save_pretrained(OUT / "scheduler")


def replace_reader(taught: UNet2DConditionModel) -> None:
    """The rest of the UNet knows only the subjects' units, so new cue words need only a new reader."""
    unet = UNet2DConditionModel.from_pretrained(OUT / "unet")
    unet.add_embedding = taught.add_embedding
    unet.register_to_config(_name_or_path="")  # or the folder that it was read from is published with it
    unet.half().save_pretrained(OUT / "unet")
