#!/usr/bin/env bash
# The small SmolVLA and its GAR, each served from LeRobot's environment to LIBERO in its own.
set -euo pipefail
run=${1:-runs/smolvla}
trap 'kill $(jobs -p)' EXIT

port=8701
for policy in teacher "$run/policy"; do
    .venvs/lerobot/bin/gar serve --teacher "$run/teacher" --teacher-kwargs '{"image_size": 64}' \
        --policy "$policy" --port $port &
    until curl --silent --fail --output /dev/null "http://127.0.0.1:$port/healthz"; do
        kill -0 $!
        sleep 1
    done
    port=$((port + 1))
done
.venvs/libero/bin/gar evaluate --policy ws://127.0.0.1:8701 ws://127.0.0.1:8702 \
    --suite libero_object/0 --env-kwargs '{"image_size": 64}' --num-envs 1 --out "$run/scores"
