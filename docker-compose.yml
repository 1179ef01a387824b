# A broker, its workers and the gateway. docs/deploy.md has the variables.
#
#   promptmill keys keys
#   docker compose --profile cpu up
#   MODEL=Qwen/Qwen3-8B docker compose --profile gpu up
#
# Then, on the host:
#
#   promptmill run prompts.jsonl -o answers.jsonl --broker tcp://127.0.0.1:5557 --key keys/client.key

x-worker: &worker
  command: >-
    worker --broker=${BROKER:-tcp://broker:5557} --key=/run/secrets/worker.key
    --model=${MODEL:-HuggingFaceTB/SmolLM2-135M-Instruct} --drain-timeout=50 --ready-file=/tmp/ready
    ${ENGINE_OPTIONS:-}
  environment:
    - HF_TOKEN
  secrets:
    - worker.key
  volumes:
    - cache:/root/.cache
  healthcheck:
    test: [CMD, test, -e, /tmp/ready]
    interval: 10s
    start_period: 30m  # a first start downloads the model
  shm_size: 8gb
  init: true
  stop_grace_period: 60s
  restart: on-failure:3
  # So that `down` stops the broker last, once the workers have drained.
  depends_on:
    - broker

services:
  broker:
    build: {context: ., target: broker}
    command: broker --bind=tcp://0.0.0.0:5557 --state=/state --key=/keys/broker.key
    ports:
      - ${PUBLISH_ON:-127.0.0.1}:5557:5557
    volumes:
      - state:/state
      # A folder and not a secret, which would go on showing the old file after a key is revoked.
      - {type: bind, source: ./keys, target: /keys, read_only: true, bind: {create_host_path: false}}
    healthcheck:
      test: [CMD, promptmill, status, "--broker=tcp://127.0.0.1:5557", --key=/keys/admin.key]
      interval: 30s
      timeout: 15s
    init: true
    restart: unless-stopped

  gateway:
    build: {context: ., target: broker}
    command: gateway --broker=tcp://broker:5557 --http=0.0.0.0:8000 --key=/run/secrets/admin.key
    ports:
      - 127.0.0.1:8000:8000
    secrets:
      - admin.key
    healthcheck:
      test: [CMD, python, -c, "import sys, urllib.request as r; r.urlopen(sys.argv[1])", "http://127.0.0.1:8000/health"]
      interval: 10s
      timeout: 5s
    init: true
    stop_grace_period: 20s
    restart: unless-stopped
    depends_on:
      - broker

  # One container runs a worker for each of the machine's GPUs. Replicas would all be given the same GPUs.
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

secrets:
  worker.key: {file: ./keys/worker.key}
  admin.key: {file: ./keys/admin.key}

volumes:
  state:
  cache:
