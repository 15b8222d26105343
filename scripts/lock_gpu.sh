#!/usr/bin/env bash
# Resolves the GPU stack for Python 3.12 on x86-64 Linux into requirements-gpu.txt, which the Dockerfile installs. It
# needs uv, and no GPU or Docker. Versions in that file stay unless they conflict, so no diff means that they resolve.
set -euo pipefail
cd "$(dirname "$0")/.."

# onnx and onnxscript are for Transformer Engine's torch bindings. Those and apex need torch and nvcc even to be
# resolved, so the Dockerfile pins them.
uv pip compile pyproject.toml - --extra sglang --extra fla --extra ray --extra wandb \
  --python-version 3.12 --python-platform x86_64-manylinux_2_39 \
  --only-binary :all: --no-binary antlr4-python3-runtime \
  --no-annotate --custom-compile-command scripts/lock_gpu.sh --output-file requirements-gpu.txt --quiet <<'END'
torch==2.11.0
sglang==0.5.15.post1
megatron-core==0.16.1
transformer-engine[core-cu13]==2.11.0
onnx
onnxscript
END
