# An image for the server, for a Ray node, or for a model's instances. It has not been built: see docs/serving/cluster.md.
FROM python:3.12-slim

# Kernels are built where they run.
RUN apt-get update && apt-get install -y --no-install-recommends g++ && rm -rf /var/lib/apt/lists/*

COPY . /src
RUN pip install --no-cache-dir "/src[ray]" && useradd --create-home kiln

USER kiln
WORKDIR /home/kiln
EXPOSE 8080 8082
CMD ["torchkiln", "serve", "--model-store", "/models", "--models", "all", "--ncs", \
     "--set", "inference_address=http://0.0.0.0:8080", "--set", "metrics_address=http://0.0.0.0:8082"]
