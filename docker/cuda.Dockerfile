# Core for NVIDIA GPUs. docs/install.md says how to run it, and what was tested.
#   docker build -f docker/cuda.Dockerfile -t core:cuda .
# Any base will do whose python3 is 3.11 or newer, with pip and a CUDA build of torch 2.11 or newer.
ARG BASE=pytorch/pytorch:2.11.0-cuda13.0-cudnn9-runtime
FROM ${BASE}

# Triton compiles its launcher when it first runs.
RUN apt-get update \
    && apt-get install --yes --no-install-recommends gcc libc6-dev python3-dev \
    && rm -rf /var/lib/apt/lists/*

RUN --mount=type=bind,target=/source,rw cd /source && sh docker/install.sh cuda /opt/core

# Naming the platform makes a container that was given no GPU say so, and not serve on its CPU.
ENV PATH=/opt/core/bin:${PATH} CORE_PLATFORM=cuda CORE_HOST=0.0.0.0
EXPOSE 8000
ENTRYPOINT ["core"]
CMD ["serve"]
