#!/usr/bin/env bash
# Long text -> picture (Mitra et al.), from WIT's shards to Table 1. Run it again and it does only what is missing.
#
#   recipes/wit.sh                      pocket models and data
#   PHOTOS=photos/ DATA=rows/ recipes/wit.sh       find each picture among photographs instead of drawing it
#
#   MODELS=paper WIT=shards/ CONTACT=you@example.org GILL=pretrained_ckpt.pth.tar recipes/wit.sh
#
# WIT       the folder of wit_v1.{train,val,test}.all-*.tsv.gz; or DATA, a folder with train, val and test.jsonl
# TRAIN_ROWS   how many of WIT's training rows to take, or all. Default: 359800, as in the paper; they need 43 GB
# GILL      GILL's released checkpoint. Without it, a GILL is first trained here on captions alone
# LLMS      GILL's own LM, then any others to train from scratch. Default: the preset's; for paper, OPT and Vicuna
# PROMPTS   which of the paper's three instructions to compare. Default: 1; with PHOTOS, "1 2 3"
# VICUNA_TOKENS   512 gives the paper's cut, for a model named Vicuna alone. Default: no such cut
# EXTRAS    our rows beside the paper's. Default: truncate title scene best-of-4; for paper, none
# PHOTOS    a folder to retrieve from. Only test.jsonl is needed; GILL writes no prompt to ask with, and is left out
# KEEP      KEEP=1 gives every stage --keep: stored work counts as today's code's
# LAUNCH    how to start the stages that share out work, such as "torchrun --nproc-per-node 6"
# PREPARE, ENCODE, TUNE, DRAW, FIND, SCORE   more flags for prepare, features, wit_finetune, wit_images, retrieve, metrics
set -euo pipefail
ROOT=$(CDPATH="" cd "$(dirname "$0")/.." && pwd)
MODELS=${MODELS:-pocket} OUT=${OUT:-out/wit} TRAIN_ROWS=${TRAIN_ROWS:-359800}
[ -n "${PHOTOS:-}" ] && : "${PROMPTS:=1 2 3}" "${EXTRAS=truncate title scene}"
if [ "$MODELS" = paper ]; then
  : "${LLMS:=facebook/opt-6.7b lmsys/vicuna-7b-v1.5}" "${EXTRAS=}"
  [ -n "${PHOTOS:-}" ] || : "${GILL:?the released checkpoint}"
fi
: "${LLMS:=default}" "${PROMPTS:=1}" "${EXTRAS=truncate title scene best-of-4}"
[ -x "$ROOT/.venv/bin/python" ] && PATH=$ROOT/.venv/bin:$PATH
export MINDSEYE_RUN="$$ $(date)" # so that the hub is asked about each model once
[ "${KEEP:-}" = 0 ] && KEEP=""
stage() { echo "+ python $*${KEEP:+ --keep}"; python "$ROOT/$1" "${@:2}" ${KEEP:+--keep}; }
shared() { echo "+ ${LAUNCH:-python} $*${KEEP:+ --keep}"; ${LAUNCH:-python} "$ROOT/$1" "${@:2}" ${KEEP:+--keep}; }

# 1. Rows. Only the test rows need their real pictures.
if [ -n "${WIT:-}" ]; then
  DATA=$OUT/data
  [ -n "${PHOTOS:-}" ] && SPLITS=test || SPLITS="train val test"
  for SPLIT in $SPLITS; do
    [ $SPLIT = test ] && PICTURES=--download || PICTURES=--no-download
    [ $SPLIT = train ] && [ "$TRAIN_ROWS" != all ] && LIMIT=--limit=$TRAIN_ROWS || LIMIT=""
    stage prepare.py wit "$WIT"/wit_v1.$SPLIT.all-*-of-*.tsv.gz $PICTURES $LIMIT --contact "${CONTACT:?}" \
      --out "$DATA/$SPLIT.jsonl" ${PREPARE:-}
  done
elif [ -z "${DATA:-}" ]; then
  DATA=$OUT/data
  stage prepare.py pocket wit --out "$DATA"
fi

# 2. A line of the table: get the test rows' pictures in one way, and score them against the real ones.
SCORES=()
score() {
  shared metrics.py "$OUT/$1" --rows "$DATA/test.jsonl" --out "$OUT/$1.scores.json" ${SCORE:-}
  SCORES+=("$OUT/$1.scores.json")
}
find_photos() {
  shared retrieve.py "$DATA/test.jsonl" --photos "$PHOTOS" --models "$MODELS" --out "$OUT/$1.found" "${@:2}" ${FIND:-}
  score "$1.found"
}
line() {
  if [ -n "${PHOTOS:-}" ]; then
    shared wit_images.py "$DATA/test.jsonl" --models "$MODELS" --no-draw --out "$OUT/$1.prompts" "${@:2}" ${DRAW:-}
    find_photos "$1" --prompts "$OUT/$1.prompts/prompts.jsonl"
  else
    shared wit_images.py "$DATA/test.jsonl" --models "$MODELS" --out "$OUT/$1" "${@:2}" ${DRAW:-}
    score "$1"
  fi
}

# 3. GILL learns what the renderer's text encoder makes of each human caption. Training prints the token counts.
if [ -z "${PHOTOS:-}" ]; then
  for SPLIT in train val; do
    shared features.py "$DATA/$SPLIT.jsonl" --captions --models "$MODELS" --out "$OUT/$SPLIT.npy" ${ENCODE:-}
  done
fi
tune() {
  shared wit_finetune.py "$DATA/train.jsonl" --targets "$OUT/train.npy" --val "$DATA/val.jsonl" \
    --val-targets "$OUT/val.npy" --out "$OUT/$1.pt" "${@:2}" ${TUNE:-}
}

# 4. The lines.
line caption --method caption
START=first
for LLM in $LLMS; do
  NAME=$(basename "$LLM") CUT=""
  [ "$LLM" = default ] && WITH="" || WITH=--llm=$LLM
  case $NAME in *[Vv]icuna*) CUT=${VICUNA_TOKENS:+--max-tokens=$VICUNA_TOKENS} ;; esac
  for PROMPT in $PROMPTS; do
    [ "$PROMPT" = 1 ] && FOLDER=zero-shot-$NAME || FOLDER=zero-shot-$NAME-prompt-$PROMPT
    line "$FOLDER" --method zero-shot --prompt "$PROMPT" $WITH
  done
  [ -n "${PHOTOS:-}" ] && continue
  if [ $START = first ]; then
    [ -n "${GILL:-}" ] || { tune on-captions --captions-alone $WITH; GILL=$OUT/on-captions.pt; }
    line gill --method gill --gill "$GILL" $WITH
    tune "on-paragraphs-$NAME" --gill "$GILL" $WITH $CUT
  else
    tune "on-paragraphs-$NAME" $WITH $CUT
  fi
  START=scratch
  line "gill-tuned-$NAME" --method gill --gill "$OUT/on-paragraphs-$NAME.pt"
done
for EXTRA in $EXTRAS; do
  case $EXTRA in
    best-of-4) line scene-best-of-4 --method scene --best-of 4 $WITH ;;
    *) line "$EXTRA" --method "$EXTRA" $WITH ;;
  esac
done
[ -z "${PHOTOS:-}" ] || find_photos pooled
stage report.py "${SCORES[@]}" --out "$OUT/report.html"
