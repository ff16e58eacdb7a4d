# Core for AMD Instinct GPUs. docs/install.md says how to run it, and what was tested.
#   docker build -f docker/rocm.Dockerfile -t core:rocm .
# Any base will do whose python3 is 3.11 or newer, with pip and a ROCm build of torch 2.11 or newer.
ARG BASE=rocm/pytorch:rocm7.14.1_ubuntu24.04_py3.12_pytorch_release_2.11.0
FROM ${BASE}

# Triton compiles its launcher when it first runs, and pip fetches aiter with git.
RUN apt-get update \
    && apt-get install --yes --no-install-recommends gcc git libc6-dev python3-dev \
    && rm -rf /var/lib/apt/lists/*

# A base that has aiter keeps its own. Otherwise this is a wheel's path or URL, `none`, or empty for
# the commit in requirements/aiter.sh.
ARG AITER=
RUN --mount=type=bind,target=/source,rw cd /source && sh docker/install.sh rocm /opt/core

# Naming the platform makes a container that was given no GPU say so, and not serve on its CPU.
ENV PATH=/opt/core/bin:${PATH} CORE_PLATFORM=rocm CORE_HOST=0.0.0.0
EXPOSE 8000
ENTRYPOINT ["core"]
CMD ["serve"]
