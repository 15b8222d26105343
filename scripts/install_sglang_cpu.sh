#!/usr/bin/env bash
# Builds an environment in which unmodified SGLang runs on a CPU, for the tests:  install_sglang_cpu.sh FOLDER
#
# SGLang's own requirements are several GB of CUDA kernels, so it goes in without them, beside what it imports on its
# torch_native path.
set -euo pipefail
folder=${1:?usage: install_sglang_cpu.sh FOLDER}
"${PYTHON:-python3}" -m venv "$folder"
install=("$folder/bin/python" -m pip install --quiet --constraint "$(dirname "$0")/../constraints.txt")

"${install[@]}" torch triton transformers aiohttp dill einops fastapi gguf ipython jsonschema loguru msgspec \
  openai==2.6.1 orjson partial-json-parser pillow psutil pybase64 python-multipart pyzmq requests scipy sentencepiece setproctitle \
  soundfile uvicorn uvloop zstandard
"${install[@]}" --no-deps sglang compressed-tensors torchvision

# Importing torchvision registers compiled operators that a CPU build of torch cannot load. SGLang calls none of them.
for file in "$folder"/lib/python*/site-packages/torchvision/_meta_registrations.py; do
  truncate --size 0 "$file"
done
