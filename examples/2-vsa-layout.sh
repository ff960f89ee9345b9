#!/usr/bin/env bash
# Video sparse attention spends much of its time on layout copies, which one pass replaces bit for bit.
source "$(dirname "$0")/common.sh"

spdiag profile --model wan --preset tuned --attention vsa --layout legacy --ranks 1 \
    $(by_device "--layers 4" "") --out "$runs/vsa" "$@"
spdiag fix "$runs/vsa" --only fused-layout
