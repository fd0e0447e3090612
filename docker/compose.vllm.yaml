# Replaces the simulated workers of compose.yaml with vLLM on one NVIDIA GPU. It needs the NVIDIA
# Container Toolkit. Run these commands in this folder:
#
#   (umask 077; for name in API_KEY JOIN_TOKEN ADMIN_TOKEN; do echo "USHER_$name=$(openssl rand -hex 24)"; done >.env)
#   echo USHER_ENDPOINT=qwen >>.env              # the `model` that clients ask for
#   docker compose -f compose.yaml -f compose.vllm.yaml up --detach
#
# Set MODEL to choose another model, and HF_TOKEN if that model is gated. For each further GPU, copy
# the services `vllm` and `worker` under new names.

services:
  gateway:
    # Require real secrets, so that the demo's well-known ones never give access to a GPU.
    environment:
      USHER_API_KEY: ${USHER_API_KEY:?choose a key for clients}
      USHER_JOIN_TOKEN: ${USHER_JOIN_TOKEN:?choose a token for workers}
      USHER_ADMIN_TOKEN: ${USHER_ADMIN_TOKEN:?choose a token for the admin address}

  worker:
    # This sidecar joins the gateway before vLLM is ready, so `usher status` shows the model loading.
    command: >-
      worker --gateway http://gateway:8080 --relay --price ${PRICE:-0}
      --engine http://vllm:8000 --backend vllm --slots ${SLOTS:-64}
    deploy:
      replicas: 1
    healthcheck:
      start_period: 30m

  # vLLM publishes no port, because only the sidecar checks that a request is authorised.
  vllm:
    image: ${VLLM_IMAGE:-vllm/vllm-openai:v0.36.0}
    entrypoint: vllm serve
    command: ${MODEL:-Qwen/Qwen3-0.6B} --host 0.0.0.0 --port 8000 --max-num-seqs ${SLOTS:-64}
    environment: [HF_TOKEN]
    volumes:
      - models:/root/.cache
    # PyTorch's processes exchange tensors through shared memory.
    shm_size: 8gb
    deploy:
      resources:
        reservations:
          devices:
            - {driver: nvidia, count: 1, capabilities: [gpu]}
    healthcheck:
      test: [CMD, python3, -c, "import urllib.request; urllib.request.urlopen('http://127.0.0.1:8000/health')"]
      interval: 10s
      start_period: 30m
    restart: unless-stopped

volumes:
  models:
