# docker build -f deploy/Dockerfile -t landscape-service .
# Torch's wheels bring their own CUDA libraries, so one image serves GPU and CPU nodes.
# They are built for CUDA 13, which needs version 580 or later of a GPU node's driver.
FROM python:3.12-slim

# KubeRay's probes use wget, the cluster launcher uses rsync, and torch.compile needs a compiler.
RUN apt-get update \
 && apt-get install -y --no-install-recommends g++ openssh-client procps rsync wget \
 && rm -rf /var/lib/apt/lists/*

RUN pip install --no-cache-dir torch==2.13.0 "ray[default]==2.61.0"
COPY pyproject.toml README.md /src/
COPY landscape_service /src/landscape_service
RUN pip install --no-cache-dir "/src[all]" boto3

RUN useradd --create-home ray
USER ray
WORKDIR /home/ray
COPY --chown=ray jobs jobs

# The container runtime mounts the driver only for an image that asks. GKE mounts it at this path.
ENV NVIDIA_VISIBLE_DEVICES=all NVIDIA_DRIVER_CAPABILITIES=compute,utility \
    LD_LIBRARY_PATH=/usr/local/nvidia/lib64

# The token itself is given when a container starts. Without one, Ray refuses to.
ENV RAY_AUTH_MODE=token RAY_USAGE_STATS_ENABLED=0
