# Three images: `broker` is small and also runs the gateway, `gpu` has the official vLLM, and `cpu` runs anywhere.
FROM python:3.12-slim AS broker
WORKDIR /promptmill
COPY pyproject.toml README.md LICENSE ./
COPY src src
COPY broker broker
COPY client client
COPY worker worker
RUN pip install --no-cache-dir ".[http]"
ENTRYPOINT ["promptmill"]

FROM broker AS gpu
# Triton compiles its launchers with a C compiler.
# There is no nvcc, so workers do without FlashInfer's sampler and DeepGEMM.
RUN apt-get update && apt-get install -y --no-install-recommends g++ && rm -rf /var/lib/apt/lists/*
RUN pip install --no-cache-dir ".[gpu]"

FROM broker AS cpu
RUN apt-get update && apt-get install -y --no-install-recommends libnuma1 && rm -rf /var/lib/apt/lists/*
COPY requirements/cpu.txt ./
RUN pip install --no-cache-dir uv==0.13.15 \
    && uv pip install --system --no-cache --no-deps --compile-bytecode --requirement cpu.txt
