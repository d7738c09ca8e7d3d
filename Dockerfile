# docker build -t octavo .
# docker build -t octavo-gpu --target gpu .
ARG BASE=python:3.12-slim-bookworm

FROM $BASE AS build
RUN apt-get update && apt-get install -y --no-install-recommends g++
WORKDIR /source
COPY CMakeLists.txt LICENSE README.md pyproject.toml ./
COPY src src
RUN pip wheel --no-deps --wheel-dir /wheels .

FROM $BASE AS runtime
# tini passes SIGTERM on, which a first process ignores while it loads, and reaps orphaned ranks.
RUN apt-get update && apt-get install -y --no-install-recommends tini \
    && rm -rf /var/lib/apt/lists/* \
    && useradd --uid 10001 --gid 0 --no-create-home --home-dir /cache octavo \
    && install -d -o 10001 -g 0 -m 775 /cache
# Models and compiled kernels go to /cache. PyTorch needs USER under a uid that has no name.
ENV HOME=/cache HF_HOME=/cache/huggingface USER=octavo PIP_NO_CACHE_DIR=1
EXPOSE 8000
ENTRYPOINT ["tini", "--", "octavo", "serve", "--host", "0.0.0.0"]

# PyTorch's wheels bring CUDA, and the container runtime brings the driver.
FROM runtime AS gpu
# Triton compiles its launchers in C.
RUN apt-get update && apt-get install -y --no-install-recommends gcc libc6-dev \
    && rm -rf /var/lib/apt/lists/*
RUN --mount=from=build,source=/wheels,target=/wheels pip install "$(ls /wheels/*.whl)[gpu]"
ENV NVIDIA_DRIVER_CAPABILITIES=compute,utility
USER 10001

FROM runtime AS cpu
RUN --mount=from=build,source=/wheels,target=/wheels pip install /wheels/*.whl
USER 10001
