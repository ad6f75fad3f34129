# A master with Locust's web UI on http://localhost:8089, its workers, and a server to test.
#
#   docker compose up --build --scale worker=4                          the simulator
#   TARGET_URL=http://tgi:80 docker compose --profile tgi up --build    real TGI, on a GPU
name: llm-users

x-llm-users: &llm-users
  build: .
  read_only: true
  tmpfs: [/tmp]
  cap_drop: [ALL]
  security_opt: ["no-new-privileges:true"]
  # Longer than load.drain, so that open requests end and the results are written.
  stop_grace_period: 45s
  ulimits:
    nofile: 65536

services:
  master:
    <<: *llm-users
    command: >-
      run --url ${TARGET_URL:-http://simulator:8080}
      --web --web-host 0.0.0.0 --web-port 8089
      --master --master-bind-host 0.0.0.0 --master-bind-port 5557
    # The workers' port has no authentication, so it is not published.
    ports: ["127.0.0.1:8089:8089"]
    environment: [HF_TOKEN]
    volumes: ["work:/work"]
    # Services stop in the reverse order, and the master needs the others while it drains.
    depends_on: [simulator, worker]

  worker:
    <<: *llm-users
    command: worker --master-host master --master-port 5557
    deploy:
      replicas: 2

  simulator:
    <<: *llm-users
    command: simulate --host 0.0.0.0 --port 8080 --grpc-port 8001
    ports: ["127.0.0.1:8080:8080", "127.0.0.1:8001:8001"]

  tgi:
    profiles: [tgi]
    image: ghcr.io/huggingface/text-generation-inference:3.3.5
    command: --model-id ${MODEL_ID:-HuggingFaceH4/zephyr-7b-beta}
    environment: [HF_TOKEN]
    shm_size: 1g
    volumes: ["models:/data"]
    deploy:
      resources:
        reservations:
          devices:
            - {driver: nvidia, count: all, capabilities: [gpu]}

volumes:
  work:
  models:
