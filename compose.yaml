# The service on PostgreSQL, and with `--profile gpu` or `--profile cpu` a worker. See docs/deployment.md.
name: shardwright

x-worker: &worker
  build: { context: ., target: worker }
  environment:
    SHARDWRIGHT_URL: http://planner:8000
    SHARDWRIGHT_TOKEN: &token ${SHARDWRIGHT_TOKEN:?Set SHARDWRIGHT_TOKEN, for example to `openssl rand -hex 32`}
  depends_on:
    planner: { condition: service_healthy }
  # Ranks on one machine talk through shared memory.
  shm_size: 8gb
  init: true
  restart: unless-stopped
  stop_grace_period: 30s

services:
  database:
    image: postgres:17
    environment:
      POSTGRES_USER: shardwright
      POSTGRES_PASSWORD: &password ${POSTGRES_PASSWORD:?Set POSTGRES_PASSWORD, for example to `openssl rand -hex 32`}
    volumes:
      - database:/var/lib/postgresql/data
    networks: [storage]
    healthcheck:
      test: [CMD, pg_isready, --host=127.0.0.1, --username=shardwright]
      interval: 5s
    restart: unless-stopped

  planner:
    build: { context: ., target: planner }
    environment:
      SHARDWRIGHT_TOKEN: *token
      SHARDWRIGHT_DATABASE_URL: postgresql://shardwright@database/shardwright
      # Apart from the URL, where some characters would need escaping.
      PGPASSWORD: *password
    ports:
      - 127.0.0.1:8000:8000
    networks: [default, storage]
    depends_on:
      database: { condition: service_healthy }
    init: true
    restart: unless-stopped
    stop_grace_period: 30s

  gpu-worker:
    <<: *worker
    profiles: [gpu]
    deploy:
      resources:
        reservations:
          devices:
            - { driver: nvidia, count: all, capabilities: [gpu] }

  cpu-worker:
    <<: *worker
    profiles: [cpu]
    build: { context: ., target: planner }
    command: [worker]
    healthcheck: { disable: true }

networks:
  storage: { internal: true }

volumes:
  database:
