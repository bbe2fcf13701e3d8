#!/usr/bin/env bash
# Long text -> picture (Mitra et al.), from WIT's shards to Table 1. Run it again and it does only what is missing.
#
#   recipes/wit.sh                      pocket models and data
#
#   MODELS=paper WIT=shards/ CONTACT=you@example.org GILL=pretrained_ckpt.pth.tar recipes/wit.sh
#
# WIT       the folder of wit_v1.{train,val,test}.all-*.tsv.gz; or DATA, a folder with train, val and test.jsonl
# GILL      GILL's released checkpoint. Without it, a GILL is first trained here on captions alone
# LLMS      GILL's own LM, then any others to train from scratch. Default: the set's; for paper, OPT and Vicuna
# EXTRAS    our rows beside the paper's. Default: truncate title scene best-of-4; for paper, none
# LAUNCH    how to start the stages that share out work, such as "torchrun --nproc-per-node 6"
# PREPARE, ENCODE, TUNE, DRAW, SCORE   more flags for prepare, features, wit_finetune, wit_images and metrics
set -euo pipefail
ROOT=$(dirname "$0")/..
MODELS=${MODELS:-pocket} OUT=${OUT:-out/wit}
case $MODELS in
  paper) : "${LLMS:=facebook/opt-6.7b lmsys/vicuna-7b-v1.5}" "${EXTRAS=}" "${GILL:?the released checkpoint}" ;;
  *) : "${LLMS:=default}" "${EXTRAS=truncate title scene best-of-4}" ;;
esac
[ -x "$ROOT/.venv/bin/python" ] && PATH=$ROOT/.venv/bin:$PATH
stage() { echo "+ python $*"; python "$ROOT/$1" "${@:2}"; }
shared() { echo "+ ${LAUNCH:-python} $*"; ${LAUNCH:-python} "$ROOT/$1" "${@:2}"; }

# 1. Rows. Only the test rows need their real pictures.
if [ -n "${WIT:-}" ]; then
  DATA=$OUT/data
  for SPLIT in train val test; do
    [ $SPLIT = test ] && PICTURES=--download || PICTURES=--no-download
    stage prepare.py wit "$WIT"/wit_v1.$SPLIT.all-*-of-*.tsv.gz $PICTURES --contact "${CONTACT:?}" --out "$DATA/$SPLIT.jsonl" ${PREPARE:-}
  done
elif [ -z "${DATA:-}" ]; then
  DATA=$OUT/data
  stage prepare.py pocket wit --out "$DATA"
fi

# 2. GILL's targets: what the renderer's text encoder makes of each human caption.
for SPLIT in train val; do
  stage features.py "$DATA/$SPLIT.jsonl" --captions --models "$MODELS" --out "$OUT/$SPLIT.npy" ${ENCODE:-}
done
tune() {
  shared wit_finetune.py "$DATA/train.jsonl" --targets "$OUT/train.npy" --val "$DATA/val.jsonl" \
    --val-targets "$OUT/val.npy" --out "$OUT/$1.pt" "${@:2}" ${TUNE:-}
}

# 3. A line of the table: draw the test rows one way, and score the pictures against the real ones.
SCORES=()
line() {
  shared wit_images.py "$DATA/test.jsonl" --models "$MODELS" --out "$OUT/$1" "${@:2}" ${DRAW:-}
  stage metrics.py "$OUT/$1" --rows "$DATA/test.jsonl" --out "$OUT/$1.scores.json" ${SCORE:-}
  SCORES+=("$OUT/$1.scores.json")
}

line caption --method caption
START=first
for LLM in $LLMS; do
  NAME=$(basename "$LLM")
  [ "$LLM" = default ] && WITH="" || WITH=--llm=$LLM
  line "zero-shot-$NAME" --method zero-shot $WITH
  if [ $START = first ]; then
    [ -n "${GILL:-}" ] || { tune on-captions --captions-alone $WITH; GILL=$OUT/on-captions.pt; }
    line gill --method gill --gill "$GILL" $WITH
    tune "on-paragraphs-$NAME" --gill "$GILL" $WITH
  else
    tune "on-paragraphs-$NAME" $WITH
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
stage report.py "${SCORES[@]}" --out "$OUT/report.html"
