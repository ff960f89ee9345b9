#!/usr/bin/env bash
# Latte with DSP is bound by all-to-all on a small video. From what size do more GPUs pay?
source "$(dirname "$0")/common.sh"

spdiag profile --model latte --preset tuned --sp dsp --ranks 2 $(stand_in 2 --share-gpu) \
    $(by_device "--layers 4" "") --out "$runs/dsp" "$@"
spdiag plan --model latte --gpu a800 --link nvlink --gpus 8
