#!/usr/bin/env bash
# Picture-guided writing (iNLG), from raw data to a table: text only, prefix only, prefix with the contrastive loss,
# and the same with shuffled pictures. Run it again and it does only what is missing.
#
#   recipes/inlg.sh rocstories          pocket models and data; the other tasks are activitynet and commongen
#
#   MODELS=paper SEEDS="41 42 43" TRAIN=train.csv TEST=test.csv \
#   CAPTIONS=captions_train2017.json IMAGES=train2017 recipes/inlg.sh rocstories
#
# TRAIN, TEST        the task's published files. FRACTION (0.01) of TRAIN is used
# CAPTIONS, IMAGES   captioned photographs for the mapper, in the format CAPTION_SET: coco, or vist for commongen
# PHOTOS             a folder of photographs to find each context's picture in, instead of drawing it
# ALSO               more scores. Default for paper: mauve (pip install ".[mauve]"), and meteor where Java is installed
# KEEP               KEEP=1 gives every stage --keep: stored work counts as today's code's
# LAUNCH             how to start the stages that share out rows, such as "torchrun --nproc-per-node 6"
# DRAW, ENCODE, PRETRAIN, TUNE, SCORE   more flags for render (or retrieve), features, pretrain_mapper, finetune and metrics
set -euo pipefail
TASK=${1:?usage: recipes/inlg.sh activitynet|rocstories|commongen}
ROOT=$(dirname "$0")/..
MODELS=${MODELS:-pocket} SEEDS=${SEEDS:-41} OUT=${OUT:-out/$TASK}
[ -x "$ROOT/.venv/bin/python" ] && PATH=$ROOT/.venv/bin:$PATH
[ "${KEEP:-}" = 0 ] && KEEP=""
stage() { echo "+ python $*${KEEP:+ --keep}"; python "$ROOT/$1" "${@:2}" ${KEEP:+--keep}; }
shared() { echo "+ ${LAUNCH:-python} $*${KEEP:+ --keep}"; ${LAUNCH:-python} "$ROOT/$1" "${@:2}" ${KEEP:+--keep}; }

if [ "$MODELS" = paper ] && [ -z "${ALSO+given}" ]; then
  ALSO=""
  if python -c 'import importlib.util as u, sys; sys.exit(not u.find_spec("mauve"))'; then
    ALSO=mauve
  else
    echo 'MAUVE is left out. Its library is GPL-3, so it is installed apart: pip install ".[mauve]"'
  fi
  if java -version > /dev/null 2>&1; then ALSO="$ALSO meteor"; else echo "METEOR is left out: it needs Java"; fi
fi

# 1. Rows.
DATA=$OUT/data
if [ -z "${TRAIN:-}" ]; then
  stage prepare.py pocket "$TASK" --out "$DATA" --models "$MODELS"
  CAPTIONS_VAL=$DATA/captions_val.jsonl
else
  [ "$TASK" = commongen ] && USUAL=vist || USUAL=coco
  stage prepare.py "$TASK" "${TEST:?}" --out "$DATA/test.jsonl" --models "$MODELS"
  stage prepare.py "${CAPTION_SET:-$USUAL}" "${CAPTIONS:?}" --images "${IMAGES:?}" --hold-out "${HOLD_OUT:-1000}" \
    --out "$DATA/captions.jsonl" --models "$MODELS"
  CAPTIONS_VAL=$DATA/captions.held.jsonl
fi

# 2. The mapper learns to see, by captioning.
shared features.py "$DATA/captions.jsonl" --out "$OUT/captions.npy" ${ENCODE:-}
shared features.py "$CAPTIONS_VAL" --out "$OUT/captions_val.npy" ${ENCODE:-}
stage pretrain_mapper.py "$DATA/captions.jsonl" --features "$OUT/captions.npy" --task "$TASK" \
  --val "$CAPTIONS_VAL" --val-features "$OUT/captions_val.npy" --out "$OUT/mapper.pt" ${PRETRAIN:-}

# 3. Imagine each context.
imagine() {
  if [ -n "${PHOTOS:-}" ]; then
    shared retrieve.py "$DATA/$1.jsonl" --photos "$PHOTOS" --out "$OUT/$1.found" ${DRAW:-}
    shared features.py "$OUT/$1.found" --out "$OUT/$1.npy" ${ENCODE:-}
    return
  fi
  shared render.py "$DATA/$1.jsonl" --out "$OUT/$1.pictures" ${DRAW:-}
  shared features.py "$OUT/$1.pictures" --out "$OUT/$1.npy" ${ENCODE:-}
}
imagine test

# 4. Train, write and score, four ways a seed.
SCORES=()
for SEED in $SEEDS; do
  ROWS=train
  if [ -n "${TRAIN:-}" ]; then
    ROWS=train-$SEED
    stage prepare.py "$TASK" "$TRAIN" --fraction "${FRACTION:-0.01}" --seed "$SEED" --out "$DATA/$ROWS.jsonl" --models "$MODELS"
  fi
  imagine "$ROWS"
  for RUN in text prefix contrastive shuffled; do
    SEES=(--features "$OUT/$ROWS.npy" --mapper "$OUT/mapper.pt") LOOKS=(--features "$OUT/test.npy")
    case $RUN in
      text) SEES=() LOOKS=() ;;
      prefix) SEES+=(--contrastive 0) ;;
      shuffled) SEES+=(--shuffle-pictures) ;;
    esac
    NAME=$OUT/$RUN-$SEED
    stage finetune.py "$DATA/$ROWS.jsonl" --task "$TASK" ${SEES[@]+"${SEES[@]}"} --seed "$SEED" --out "$NAME" ${TUNE:-}
    shared generate.py "$DATA/test.jsonl" --model "$NAME" ${LOOKS[@]+"${LOOKS[@]}"} --out "$NAME.jsonl"
    shared metrics.py "$NAME.jsonl" --rows "$DATA/test.jsonl" --out "$NAME.scores.json" ${ALSO:+--also $ALSO} ${SCORE:-}
    SCORES+=("$NAME.scores.json")
  done
done
stage report.py "${SCORES[@]}" --out "$OUT/report.html"
