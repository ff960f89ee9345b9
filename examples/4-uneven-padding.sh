#!/usr/bin/env bash
# Tokens that do not divide by the ranks are padded, and padding without a mask changes the output.
source "$(dirname "$0")/common.sh"

video=$(by_device "--resolution 848x496 --frames 17 --layers 2" "--resolution 240x144 --frames 9") # an odd token count

spdiag profile --model wan --preset tuned --sp gather-kv --ranks 2 --padding unmasked $(stand_in 2 --share-gpu) \
    $video --out "$runs/unmasked" "$@"
spdiag fix "$runs/unmasked" --only mask-padding
spdiag sweep --model wan --ranks 1,2,4 --sp ulysses,gather-kv $(stand_in 4 --emulate) $video --out "$runs/sweep" "$@"
