"""Table 1 of Mitra et al., and which of its lines a run may be set beside."""

from pathlib import Path

from mindseye.formats.scores import Scores
from mindseye.models.presets import PAPER, RELEASED_GILL_LLM, SAMPLING

KEYS = ("clip_sim", "lpips", "caption_bertscore", "caption_sbert", "caption_rouge_l")
TABLE_1 = {
    "SD caption": (0.6477, 0.7151, 0.7033, 0.4732, 0.3462),
    "SD OPT": (0.5599, 0.7406, 0.6549, 0.3364, 0.2512),
    "SD Vicuna": (0.5998, 0.7314, 0.6669, 0.3750, 0.2692),
    "GILL": (0.5674, 0.7359, 0.6660, 0.3630, 0.2624),
    "FT-GILL OPT": (0.5947, 0.7309, 0.6798, 0.3878, 0.2884),
    "FT-GILL Vicuna": (0.6054, 0.7241, 0.6813, 0.3955, 0.2925),
}
SCORERS = {
    "clip": PAPER.scoring_clip,
    "lpips": PAPER.lpips,
    "captioner": PAPER.captioner,
    "bertscore": PAPER.caption_bertscore,
    "sbert": PAPER.sbert,
}


def paper_line(scores: Scores) -> tuple[str, dict[str, float]] | None:
    """None, unless the run was drawn and scored with the paper's own models and settings."""
    run = scores.run
    names = {role: model.name for role, model in run.models.items()}
    sampling = SAMPLING[Path(PAPER.renderer).name]
    same_scorers = all(model.name == SCORERS.get(role) for role, model in scores.scorers.items())
    same_drawing = (names.get("renderer"), run.sampling, run.best_of) == (PAPER.renderer, sampling, 1)
    own_words = any(run.options.get(flag) for flag in ("style", "prompts", "instruction"))
    if not same_scorers or not same_drawing or own_words or run.options.get("prompt") != 1:
        return None
    llm = {PAPER.llm: "Vicuna", RELEASED_GILL_LLM: "OPT"}.get(names.get("llm", ""))
    lines = {"caption": "SD caption", "zero-shot": f"SD {llm}", "gill": "GILL" if run.released else f"FT-GILL {llm}"}
    name = lines.get(run.options["method"], "")
    return (name, dict(zip(KEYS, TABLE_1[name], strict=True))) if name in TABLE_1 else None
