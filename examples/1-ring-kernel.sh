#!/usr/bin/env bash
# Ring is slower than Ulysses, and the attention kernel is to blame, not the communication.
source "$(dirname "$0")/common.sh"

spdiag profile --model wan --preset tuned --sp ring --ranks 2 $(stand_in 2 --emulate) \
    $(by_device "--attention efficient --layers 2" "--attention math --frames 33 --steps 2") --out "$runs/ring" "$@"
spdiag fix "$runs/ring" --only flash $(by_device "--only cudnn" "")
