# From the repository's root: docker build -f examples/kubernetes/Dockerfile -t torchkiln-hf:1 .
FROM python:3.12-slim

# Kernels are built where they run.
RUN apt-get update && apt-get install -y --no-install-recommends g++ && rm -rf /var/lib/apt/lists/*

COPY . /src
RUN pip install --no-cache-dir "/src[hf]" && useradd --create-home --uid 10001 kiln

# By number, or Kubernetes could not tell that it is not root.
USER 10001
WORKDIR /home/kiln
