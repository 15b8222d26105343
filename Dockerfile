# rlmega on its GPU stack, for x86-64. docs/install.md says which parts of this file have been checked.

# The devel image, since SGLang compiles kernels when it starts. Without cuDNN, since Transformer Engine would prefer
# the system's to torch's. apex wants nvcc's version to be torch's CUDA version.
FROM nvidia/cuda:13.0.2-devel-ubuntu24.04

# libnuma is for SGLang's kernels, and ibverbs for NCCL over InfiniBand.
RUN apt-get update \
    && DEBIAN_FRONTEND=noninteractive apt-get install --yes --no-install-recommends \
        build-essential ca-certificates git ibverbs-providers libnuma1 python3.12-dev python3.12-venv \
    && rm -rf /var/lib/apt/lists/* \
    && python3.12 -m venv /opt/venv
ENV PATH=/opt/venv/bin:$PATH CUDA_HOME=/usr/local/cuda PIP_NO_CACHE_DIR=1

WORKDIR /opt/rlmega
COPY requirements-gpu.txt .
RUN pip install --no-deps --requirement requirements-gpu.txt

# Compilers that run at once; each takes a few GB.
ARG MAX_JOBS=8

# Transformer Engine's torch bindings, built against the headers in torch's own CUDA packages.
RUN nvidia=/opt/venv/lib/python3.12/site-packages/nvidia \
    && CPATH=$CUDA_HOME/include:$nvidia/cudnn/include:$nvidia/nccl/include:$nvidia/cu13/include \
        NVTE_PYTORCH_FORCE_BUILD=TRUE pip install --no-deps --no-build-isolation transformer-engine-torch==2.11.0

# NVIDIA's apex exists only as source: the `apex` on PyPI is an unrelated project. A build sees no GPU, so it is told
# which to compile for: A100, H100 and H200, B200.
ARG TORCH_CUDA_ARCH_LIST="8.0;9.0;10.0"
ARG APEX_COMMIT=1bcf66dc11c3f614d6a071b1bb39854189ea3110
RUN APEX_CPP_EXT=1 APEX_CUDA_EXT=1 \
    pip install --no-deps --no-build-isolation "git+https://github.com/NVIDIA/apex.git@$APEX_COMMIT"

COPY . .
RUN pip install --constraint requirements-gpu.txt '.[sglang,fla,ray,wandb]' && rlmega --version

WORKDIR /workspace
CMD ["bash"]
