# An image for the head and the workers of a Ray cluster. Build it from the root of a clone:
#   docker build -f workflows/kubernetes/Dockerfile -t REGISTRY/fedsweep:0.2.0 .
# PyTorch's wheel brings CUDA and NVRTC, so a node needs only NVIDIA's driver and container toolkit.
# For V100s, add: --build-arg TORCH="torch==2.10.0 torchvision==0.25.0"
FROM python:3.11-slim

# KubeRay's health probes call wget.
# hadolint ignore=DL3008
RUN apt-get update \
    && apt-get install -y --no-install-recommends wget \
    && rm -rf /var/lib/apt/lists/*

WORKDIR /opt/fedsweep
COPY pyproject.toml README.md constraints.txt cluster.yaml ./
COPY configs configs
COPY fedsweep fedsweep

ARG TORCH=""
# hadolint ignore=DL3013,SC2086
RUN if [ -n "$TORCH" ]; then grep -v '^torch' constraints.txt; else cat constraints.txt; fi > pins.txt \
    && pip install --no-cache-dir -c pins.txt $TORCH .

# Without the empty URL, Ray would still report to its makers that usage statistics are off.
ENV RAY_USAGE_STATS_ENABLED=0 \
    RAY_USAGE_STATS_REPORT_URL="" \
    MLFLOW_DISABLE_TELEMETRY=true \
    NVIDIA_DRIVER_CAPABILITIES=compute,utility

RUN useradd --create-home --uid 1000 ray
USER 1000
WORKDIR /home/ray
CMD ["fedsweep", "--help"]
