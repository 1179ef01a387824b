# A broker and its workers.
#
#   MODEL=Qwen/Qwen3-8B docker compose --profile gpu up
#   docker compose --profile cpu up
#
# Then, on the host:  promptmill run prompts.jsonl -o answers.jsonl --broker tcp://127.0.0.1:5557

x-worker: &worker
  command:
    - worker
    - --broker=tcp://broker:5557
    - --model=${MODEL:-HuggingFaceTB/SmolLM2-135M-Instruct}
    - --drain-timeout=50
  environment:
    - HF_TOKEN
  volumes:
    - cache:/root/.cache
  shm_size: 8gb
  init: true
  stop_grace_period: 60s
  restart: on-failure:3
  depends_on:
    - broker

services:
  broker:
    build: {context: ., target: broker}
    # Open to the other containers, and published only on the host's loopback.
    command: [broker, "--bind=tcp://0.0.0.0:5557", --state=/state, --insecure]
    ports:
      - 127.0.0.1:5557:5557
    volumes:
      - state:/state
    init: true
    restart: unless-stopped

  # One container runs a worker for each of the machine's GPUs.
  worker:
    <<: *worker
    profiles: [gpu]
    build: {context: ., target: gpu}
    deploy:
      resources:
        reservations:
          devices:
            - {driver: nvidia, count: all, capabilities: [gpu]}

  cpu-worker:
    <<: *worker
    profiles: [cpu]
    build: {context: ., target: cpu}

volumes:
  state:
  cache:
