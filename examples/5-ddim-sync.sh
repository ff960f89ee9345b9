#!/usr/bin/env bash
# DDIM's table look-up blocks the host for most of every step, yet removing it saves next to nothing.
source "$(dirname "$0")/common.sh"

if [ "$gpus" -eq 0 ]; then echo "A CPU has no stream to wait for: expect no sync to be found, and no gain."; fi
spdiag profile --model wan --preset tuned --scheduler ddim --schedule index --ranks 1 --steps 8 --stacks \
    $(by_device "--layers 2 --frames 33" "") --out "$runs/ddim" "$@"
spdiag fix "$runs/ddim" --only remove-sync
