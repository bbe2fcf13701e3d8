#!/usr/bin/env bash
# Picture-guided writing (iNLG), from raw data to a table: text only, prefix only, prefix with the contrastive loss,
# and the same with shuffled pictures. Run it again and it does only what is missing.
#
#   recipes/inlg.sh rocstories          pocket models and data; the other tasks are activitynet and commongen
#
#   MODELS=paper SEEDS="41 42 43" TRAIN=train.csv TEST=test.csv \
#   CAPTIONS=captions_train2017.json IMAGES=train2017 recipes/inlg.sh rocstories
#
# TRAIN, TEST, VAL   the task's published files; VAL is optional. FRACTION (0.01) of TRAIN is used
# SET                how prepare.py reads those, if not as the task's. The task custom reads tables
# CAPTIONS, IMAGES   captioned photographs for the mapper, in the format CAPTION_SET: coco, or vist for commongen
# MAPPER             a mapper from an earlier run, instead of those
# RUNS               default: "text prefix contrastive shuffled". Add own, and each row sees its own image instead
# PHOTOS             a folder of photographs to find each context's picture in, instead of drawing it
# ALSO               more scores. Default for paper: mauve (pip install ".[mauve]"), and meteor where Java is installed
# KEEP               KEEP=1 gives every stage --keep: stored work counts as today's code's
# LAUNCH             how to start the stages that share out rows, such as "torchrun --nproc-per-node 6"
# DRAW, ENCODE, PRETRAIN, TUNE, SCORE   more flags for render (or retrieve), features, pretrain_mapper, finetune and metrics
set -euo pipefail
TASK=${1:?usage: recipes/inlg.sh activitynet|rocstories|commongen|custom}
ROOT=$(CDPATH="" cd "$(dirname "$0")/.." && pwd)
MODELS=${MODELS:-pocket} SEEDS=${SEEDS:-41} OUT=${OUT:-out/$TASK} RUNS=${RUNS:-text prefix contrastive shuffled}
[ -x "$ROOT/.venv/bin/python" ] && PATH=$ROOT/.venv/bin:$PATH
export MINDSEYE_RUN="$$ $(date)" # so that the hub is asked about each model once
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
[ "$TASK" = custom ] && : "${SET:=table}" "${TRAIN:?the task custom needs your own table}"
rows() { stage prepare.py "${SET:-$TASK}" "$2" "${@:3}" --out "$DATA/$1.jsonl" --models "$MODELS"; }
if [ -z "${TRAIN:-}" ]; then
  stage prepare.py pocket "$TASK" --out "$DATA" --models "$MODELS"
  CAPTIONS_VAL=$DATA/captions_val.jsonl VAL=$DATA/val.jsonl
else
  rows test "${TEST:?}"
  [ -z "${VAL:-}" ] || rows val "$VAL"
  [ "$TASK" = commongen ] && USUAL=vist || USUAL=coco
  [ -n "${MAPPER:-}" ] || stage prepare.py "${CAPTION_SET:-$USUAL}" "${CAPTIONS:?}" --images "${IMAGES:?}" \
    --hold-out "${HOLD_OUT:-1000}" --out "$DATA/captions.jsonl" --models "$MODELS"
  CAPTIONS_VAL=$DATA/captions.held.jsonl
fi

# 2. The mapper learns to see, by captioning.
if [ -z "${MAPPER:-}" ]; then
  MAPPER=$OUT/mapper.pt
  shared features.py "$DATA/captions.jsonl" --out "$OUT/captions.npy" ${ENCODE:-}
  shared features.py "$CAPTIONS_VAL" --out "$OUT/captions_val.npy" ${ENCODE:-}
  stage pretrain_mapper.py "$DATA/captions.jsonl" --features "$OUT/captions.npy" --task "$TASK" \
    --val "$CAPTIONS_VAL" --val-features "$OUT/captions_val.npy" --out "$MAPPER" ${PRETRAIN:-}
fi

# 3. Imagine each context.
imagine() {
  case " $RUNS " in *" own "*) shared features.py "$DATA/$1.jsonl" --out "$OUT/$1.own.npy" ${ENCODE:-} ;; esac
  if [ -n "${PHOTOS:-}" ]; then
    shared retrieve.py "$DATA/$1.jsonl" --photos "$PHOTOS" --out "$OUT/$1.found" ${DRAW:-}
    shared features.py "$OUT/$1.found" --out "$OUT/$1.npy" ${ENCODE:-}
    return
  fi
  shared render.py "$DATA/$1.jsonl" --out "$OUT/$1.pictures" ${DRAW:-}
  shared features.py "$OUT/$1.pictures" --out "$OUT/$1.npy" ${ENCODE:-}
}
imagine test
[ -z "${VAL:-}" ] || imagine val

# 4. Train, write and score, four ways a seed.
SCORES=()
for SEED in $SEEDS; do
  ROWS=train
  if [ -n "${TRAIN:-}" ]; then
    ROWS=train-$SEED
    rows "$ROWS" "$TRAIN" --fraction "${FRACTION:-0.01}" --seed "$SEED"
  fi
  imagine "$ROWS"
  for RUN in $RUNS; do
    [ "$RUN" = own ] && ARRAY=own.npy CALLED="own pictures" || ARRAY=npy CALLED=""
    SEES=(--features "$OUT/$ROWS.$ARRAY" --mapper "$MAPPER" ${VAL:+--val-features "$OUT/val.$ARRAY"})
    LOOKS=(--features "$OUT/test.$ARRAY")
    case $RUN in
      text) SEES=() LOOKS=() ;;
      prefix) SEES+=(--contrastive 0) ;;
      shuffled) SEES+=(--shuffle-pictures) ;;
      contrastive | own) ;;
      *) echo "RUNS: there is no run called $RUN" >&2 && exit 1 ;;
    esac
    NAME=$OUT/$RUN-$SEED
    stage finetune.py "$DATA/$ROWS.jsonl" --task "$TASK" ${VAL:+--val "$DATA/val.jsonl"} ${SEES[@]+"${SEES[@]}"} \
      --seed "$SEED" --out "$NAME" ${TUNE:-}
    shared generate.py "$DATA/test.jsonl" --model "$NAME" ${LOOKS[@]+"${LOOKS[@]}"} --out "$NAME.jsonl"
    shared metrics.py "$NAME.jsonl" --rows "$DATA/test.jsonl" --out "$NAME.scores.json" ${CALLED:+--name "$CALLED"} \
      ${ALSO:+--also $ALSO} ${SCORE:-}
    SCORES+=("$NAME.scores.json")
  done
done
stage report.py "${SCORES[@]}" --out "$OUT/report.html"
