# Run docker/configure first: it writes the secrets, and chooses the profiles.
# docs/how-to/deploy.md explains it all.

x-service: &service
  restart: unless-stopped
  cap_drop: [ALL]
  security_opt: ["no-new-privileges:true"]
  # This driver rotates its files.
  logging: { driver: local }

x-build: &build
  context: .
  dockerfile: docker/Dockerfile
  # Without a value, the Dockerfile's own holds.
  args: [DEBIAN_IMAGE, PYTHON_IMAGE, RUST_IMAGE]
  secrets: [build_cas]

# `init` builds this image for all of them, so that `cli` can't stay at an old version.
x-ours: &ours
  <<: *service
  image: ${COMPOSE_PROJECT_NAME:-shotrelay}-airflow
  pull_policy: never
  user: ${SHOTRELAY_USER:?run docker/configure}
  init: true
  # So a store that is on no volume fails at once, and doesn't vanish with its container.
  read_only: true
  tmpfs: [/tmp]

x-health: &health
  interval: 15s
  timeout: 20s
  retries: 4
  start_period: 3m

x-mounts:
  - &config
    type: bind
    source: ${SHOTRELAY_FOLDER:-./deployment}/config
    target: /etc/shotrelay
    read_only: true
    bind: { create_host_path: false }
  - &keys
    type: bind
    source: ${SHOTRELAY_FOLDER:-./deployment}/ssh
    target: /home/shotrelay/.ssh
    read_only: true
    bind: { create_host_path: false }
  - &aws
    type: bind
    source: ${SHOTRELAY_FOLDER:-./deployment}/aws
    target: /home/shotrelay/.aws
    read_only: true
    # A deployment from before this folder existed must still start.
    bind: { create_host_path: true }
  - &data
    type: bind
    source: ${SHOTRELAY_DATA:-${SHOTRELAY_FOLDER:-./deployment}/data}
    target: /data
    bind: { create_host_path: false }

x-catalog: &catalog
  SHOTRELAY_CATALOG: postgresql://shotrelay:${SHOTRELAY_CATALOG_PASSWORD:?run docker/configure}@postgres/shotrelay
  AWS_EC2_METADATA_DISABLED: ${AWS_EC2_METADATA_DISABLED:-true}

x-settings: &settings
  <<: *catalog
  AIRFLOW__CORE__EXECUTOR: ${SHOTRELAY_EXECUTOR:-LocalExecutor}
  AIRFLOW__CORE__FERNET_KEY: ${SHOTRELAY_FERNET_KEY:?run docker/configure}
  AIRFLOW__API_AUTH__JWT_SECRET: ${SHOTRELAY_JWT_SECRET:?run docker/configure}
  AIRFLOW__API__SECRET_KEY: ${SHOTRELAY_API_SECRET:?run docker/configure}
  # docker/entrypoint makes the tasks' address of the API server from this.
  AIRFLOW__API__BASE_URL: ${SHOTRELAY_URL:-http://127.0.0.1:${SHOTRELAY_PORT:-8080}}
  AIRFLOW__API__INSTANCE_NAME: ${COMPOSE_PROJECT_NAME:-shotrelay}
  AIRFLOW__DATABASE__SQL_ALCHEMY_CONN: postgresql+psycopg://airflow:${SHOTRELAY_AIRFLOW_DB_PASSWORD:?run docker/configure}@postgres/airflow
  AIRFLOW__DATABASE__SQL_ALCHEMY_CONN_ASYNC: postgresql+psycopg_async://airflow:${SHOTRELAY_AIRFLOW_DB_PASSWORD}@postgres/airflow
  AIRFLOW__CELERY__BROKER_URL: &broker redis://:${SHOTRELAY_REDIS_PASSWORD:?run docker/configure}@redis/0
  AIRFLOW__DAG_PROCESSOR__DAG_BUNDLE_CONFIG_LIST: >-
    [{"name": "shotrelay", "classpath": "shotrelay.provider.bundle.ShotrelayBundle", "kwargs": {}}]
  AIRFLOW__CORE__LOAD_EXAMPLES: "False"
  AIRFLOW__CELERY__WORKER_CONCURRENCY: "32"
  # A message that Celery delivered again would fail the try that is still running.
  AIRFLOW__CELERY__TASK_ACKS_LATE: "False"
  # So a worker that stops can lose a task that it has just taken. Airflow then sends it again,
  # by default after ten minutes, and only twice.
  AIRFLOW__SCHEDULER__TASK_QUEUED_TIMEOUT: "120"
  AIRFLOW__SCHEDULER__TASK_QUEUED_TIMEOUT_CHECK_INTERVAL: "20"
  AIRFLOW__SCHEDULER__NUM_STUCK_IN_QUEUED_RETRIES: "15"
  AIRFLOW__CELERY__EXTRA_CELERY_CONFIG: '{"worker_disable_prefetch": true}'
  AIRFLOW__LOGGING__BASE_LOG_FOLDER: /logs
  # Airflow's home is in memory, and these grow with every parse.
  AIRFLOW__LOGGING__DAG_PROCESSOR_CHILD_PROCESS_LOG_DIRECTORY: /logs/dag_processor

x-airflow: &airflow
  <<: *ours
  env_file: &tuning src/shotrelay/embedded/airflow.env
  environment: *settings
  volumes: [*config, "logs:/logs"]
  depends_on:
    init: { condition: service_completed_successfully }

# These run tasks or triggers, and so reach the sites.
x-working: &working
  <<: *airflow
  volumes: [*config, *keys, *aws, *data, "logs:/logs", "backups:/backups"]
  depends_on:
    api-server: { condition: service_healthy }

x-site: &site
  <<: *ours
  profiles: [demo]
  image: ${COMPOSE_PROJECT_NAME:-shotrelay}-site
  healthcheck:
    <<: *health
    test: [CMD-SHELL, "ssh-keyscan -t ed25519 -p 2222 127.0.0.1 | grep -q ssh-ed25519"]

x-site-keys: &site-keys
  type: bind
  target: /etc/site
  read_only: true
  bind: { create_host_path: false }

services:
  postgres:
    <<: *service
    # No newer than the pg_dump that comes with shotrelay.
    image: ${POSTGRES_IMAGE:-postgres:18-bookworm}
    user: postgres
    command: >-
      postgres -c max_connections=300 -c shared_buffers=256MB -c maintenance_work_mem=128MB
      -c max_wal_size=4GB -c random_page_cost=1.1
    environment:
      POSTGRES_PASSWORD: &superuser ${SHOTRELAY_POSTGRES_PASSWORD:?run docker/configure}
      POSTGRES_INITDB_ARGS: --encoding=UTF8 --locale=C
    volumes: ["postgres:/var/lib/postgresql"]
    shm_size: 1gb
    stop_grace_period: 1m
    healthcheck:
      <<: *health
      # Over TCP, since a server on the socket alone is still being set up.
      test: [CMD, pg_isready, --host, 127.0.0.1]

  init:
    <<: *ours
    build: { <<: *build, target: airflow }
    restart: "no"
    command: python /opt/docker/init.py
    env_file: *tuning
    environment:
      <<: *settings
      PGHOST: postgres
      PGUSER: postgres
      PGPASSWORD: *superuser
      AIRFLOW_DB_PASSWORD: ${SHOTRELAY_AIRFLOW_DB_PASSWORD}
      CATALOG_PASSWORD: ${SHOTRELAY_CATALOG_PASSWORD}
    volumes: [*config, *data, "logs:/logs", "backups:/backups"]
    depends_on:
      postgres: { condition: service_healthy }

  api-server:
    <<: *airflow
    command: airflow api-server
    environment:
      <<: *settings
      AIRFLOW__CORE__SIMPLE_AUTH_MANAGER_USERS: admin:admin # name:role
      AIRFLOW__CORE__SIMPLE_AUTH_MANAGER_PASSWORDS_FILE: /tmp/passwords.json
      SHOTRELAY_ADMIN_PASSWORD: ${SHOTRELAY_ADMIN_PASSWORD:?run docker/configure}
    ports: ["${SHOTRELAY_LISTEN:-127.0.0.1}:${SHOTRELAY_PORT:-8080}:8080"]
    healthcheck:
      <<: *health
      test: [CMD, python, /opt/docker/health.py, metadatabase]

  dag-processor:
    <<: *airflow
    command: airflow dag-processor
    healthcheck:
      <<: *health
      test: [CMD, python, /opt/docker/health.py, dag_processor]

  scheduler:
    <<: *working
    command: airflow scheduler
    healthcheck:
      <<: *health
      test: [CMD, python, /opt/docker/health.py, scheduler]

  triggerer:
    <<: *working
    command: airflow triggerer
    healthcheck:
      <<: *health
      test: [CMD, python, /opt/docker/health.py, triggerer]

  # Removes the runs and logs that are older than keep_runs.
  housekeeping:
    <<: *airflow
    command: python -m shotrelay.embedded.housekeeping

  # docker compose run --rm cli shotrelay status
  cli:
    <<: *working
    profiles: [cli]
    restart: "no"
    environment: *catalog
    depends_on:
      postgres: { condition: service_healthy }

  redis:
    <<: *service
    profiles: [celery]
    image: ${REDIS_IMAGE:-redis:7.4-bookworm}
    user: redis
    # Through stdin, since anybody on the host can read a command line.
    command:
      - sh
      - -c
      - |
        exec redis-server - <<END
        requirepass "$$REDISCLI_AUTH"
        appendonly yes
        END
    environment:
      REDISCLI_AUTH: ${SHOTRELAY_REDIS_PASSWORD}
    volumes: ["redis:/data"]
    healthcheck:
      <<: *health
      test: [CMD-SHELL, "redis-cli ping | grep -q PONG"]

  worker:
    <<: *working
    profiles: [celery]
    command: airflow celery worker
    environment:
      <<: *settings
      CELERY_BROKER_URL: *broker
    depends_on:
      api-server: { condition: service_healthy }
      redis: { condition: service_healthy }
    healthcheck:
      <<: *health
      test: [CMD-SHELL, 'celery inspect ping --timeout 10 --destination "celery@$$(uname -n)"']

  s3:
    <<: *ours
    profiles: [demo]
    command: python /opt/docker/s3.py
    environment:
      AWS_EC2_METADATA_DISABLED: "true"
    healthcheck:
      <<: *health
      test: [CMD, python, -c, "import socket; socket.create_connection(('127.0.0.1', 9000))"]

  tokyo:
    <<: *site
    build: { <<: *build, target: site }
    volumes: ["tokyo:/data", { <<: *site-keys, source: ./deployment/demo/sites/tokyo }]

  rec:
    <<: *site
    volumes: ["rec:/data", { <<: *site-keys, source: ./deployment/demo/sites/rec }]

  nii:
    <<: *site
    volumes: ["nii:/data", { <<: *site-keys, source: ./deployment/demo/sites/nii }]

  # So that nobody has to wait for the night.
  first-sync:
    <<: *airflow
    profiles: [demo]
    restart: "no"
    command:
      - sh
      - -c
      - |
        if ! grep -q s3://synthetic-lhd "$$SHOTRELAY_CONFIG"; then
          echo "this is not the demo's configuration: run 'docker/configure demo'" >&2
          exit 2
        fi
        for _ in $$(seq 30); do airflow dags trigger lhd_sync && exit; sleep 5; done
        exit 1
    depends_on:
      dag-processor: { condition: service_healthy }
      scheduler: { condition: service_healthy }
      s3: { condition: service_healthy }
      tokyo: { condition: service_healthy }
      rec: { condition: service_healthy }
      nii: { condition: service_healthy }

secrets:
  build_cas:
    file: ${SHOTRELAY_BUILD_CAS:-/dev/null}

volumes:
  postgres:
  backups:
  logs:
  redis:
  tokyo:
  rec:
  nii:
