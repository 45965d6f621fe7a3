# From the repository's root:
#   docker build -f deploy/Dockerfile -t rewardserve:0.1.0.dev0-cuda .
#   docker build -f deploy/Dockerfile -t rewardserve:0.1.0.dev0-cpu --build-arg DEVICE=cpu .
ARG DEVICE=cuda

FROM python:3.11-slim-bookworm AS base
# The CPU's kernels and Triton's launchers are compiled where they run. bubblewrap is the sandbox of code rewards.
RUN apt-get update \
    && apt-get install --yes --no-install-recommends bubblewrap g++ \
    && rm -rf /var/lib/apt/lists/*
ENV PIP_DISABLE_PIP_VERSION_CHECK=1 PIP_NO_CACHE_DIR=1 PIP_ROOT_USER_ACTION=ignore
COPY deploy/requirements /requirements

# CUDA's libraries come as wheels, and the driver comes from the node.
FROM base AS cuda
RUN pip install --no-deps --requirement /requirements/cuda.txt
# GKE mounts the driver at /usr/local/nvidia, and leaves it to the image to look there.
ENV NVIDIA_DRIVER_CAPABILITIES=compute,utility LD_LIBRARY_PATH=/usr/local/nvidia/lib64 PATH=$PATH:/usr/local/nvidia/bin

FROM base AS cpu
ARG TORCH_CPU_INDEX=https://download.pytorch.org/whl/cpu
RUN pip install --no-deps --index-url "$TORCH_CPU_INDEX" "$(grep '^torch==' /requirements/common.txt)"

FROM ${DEVICE}
RUN pip install --no-deps --requirement /requirements/common.txt
RUN --mount=type=bind,target=/source,rw \
    pip install --no-deps --no-build-isolation /source \
    && pip check
RUN useradd --uid 1000 --create-home rewardserve \
    && install --directory --owner rewardserve --group rewardserve /cache /state
USER 1000:1000
WORKDIR /home/rewardserve
ENV HF_HOME=/cache/huggingface XDG_CACHE_HOME=/cache PYTHONUNBUFFERED=1 RAY_USAGE_STATS_ENABLED=0 REWARDSERVE_HOST=0.0.0.0
# The replicas' logs also go to the container's output, where `kubectl logs` and log collectors look.
ENV REWARDSERVE_LOG_COPY=/proc/1/fd/1
EXPOSE 8000
ENTRYPOINT ["rewardserve"]
CMD ["serve", "demo"]
