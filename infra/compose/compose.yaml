# A whole cluster on one machine. docs/deployment.md says what to put in .env beside this file.
x-settings: &settings
  COPPICE_TEMPORAL_ADDRESS: temporal:7233
  COPPICE_STORE: s3://coppice/data
  COPPICE_S3_ENDPOINT: http://s3:8333
  COPPICE_S3_CREATE_BUCKET: 'true'
  COPPICE_SECRET: ${COPPICE_SECRET:?set it in .env}
  COPPICE_LISTEN: 0.0.0.0
  COPPICE_MONITOR_PORT: '9400'
  AWS_ACCESS_KEY_ID: coppice
  AWS_SECRET_ACCESS_KEY: ${S3_PASSWORD:?set it in .env}

x-coppice: &coppice
  image: coppice
  restart: unless-stopped
  depends_on: [temporal, temporal-namespace, s3]
  healthcheck:
    test: [CMD, curl, --fail, --silent, 'http://127.0.0.1:9400/readyz']
    interval: 10s
    start_period: 5m

x-host: &host
  <<: *coppice
  # For KVM, FUSE, namespaces, cgroups and nftables.
  privileged: true
  # So that on the way down a host can still pause and upload its sandboxes.
  depends_on: [temporal, s3, worker]
  stop_grace_period: 10m
  tmpfs: [/run]

x-database: &database
  DB: postgres12
  DB_PORT: '5432'
  POSTGRES_SEEDS: postgres
  POSTGRES_USER: temporal
  POSTGRES_PWD: ${POSTGRES_PASSWORD:?set it in .env}

x-temporal-setup: &temporal-setup
  image: temporalio/admin-tools:1.30.1
  restart: on-failure
  entrypoint: [sh, /etc/coppice/temporal-setup.sh]
  volumes: ['../kubernetes/temporal-setup.sh:/etc/coppice/temporal-setup.sh:ro']

services:
  postgres:
    image: postgres:16
    restart: unless-stopped
    environment:
      POSTGRES_USER: temporal
      POSTGRES_PASSWORD: ${POSTGRES_PASSWORD:?set it in .env}
    healthcheck:
      # Over TCP, since the server that makes a new database listens only on a socket.
      test: [CMD, pg_isready, --host, 127.0.0.1, --username, temporal]
      interval: 2s
      retries: 60
    volumes: ['postgres:/var/lib/postgresql/data']

  temporal-schema:
    <<: *temporal-setup
    command: [schema]
    depends_on:
      postgres: { condition: service_healthy }
    environment: *database

  temporal:
    image: temporalio/server:1.30.1
    restart: unless-stopped
    depends_on:
      temporal-schema: { condition: service_completed_successfully }
    environment:
      <<: *database
      # A database keeps the number that it was first started with.
      NUM_HISTORY_SHARDS: '512'
      DYNAMIC_CONFIG_FILE_PATH: /etc/coppice/temporal-settings.yaml
    volumes: ['../kubernetes/temporal-settings.yaml:/etc/coppice/temporal-settings.yaml:ro']

  temporal-namespace:
    <<: *temporal-setup
    command: [namespace]
    depends_on: [temporal]
    environment:
      TEMPORAL_ADDRESS: temporal:7233
      DEFAULT_NAMESPACE_RETENTION: 72h

  temporal-ui:
    image: temporalio/ui:2.49.1
    restart: unless-stopped
    depends_on: [temporal]
    environment:
      TEMPORAL_ADDRESS: temporal:7233
    ports: ['127.0.0.1:8402:8080']

  s3:
    image: chrislusf/seaweedfs:4.18
    restart: unless-stopped
    command:
      [
        server,
        -dir=/data,
        -ip=127.0.0.1,
        -ip.bind=127.0.0.1,
        -s3,
        -s3.ip.bind=0.0.0.0,
        -volume.max=0,
        -master.volumeSizeLimitMB=1024,
        -master.telemetry=false,
      ]
    environment:
      AWS_ACCESS_KEY_ID: coppice
      AWS_SECRET_ACCESS_KEY: ${S3_PASSWORD:?set it in .env}
    volumes: ['s3:/data']

  api:
    <<: *coppice
    build: { context: ../.., dockerfile: infra/Dockerfile }
    command: [api]
    environment:
      <<: *settings
      COPPICE_API_KEY: ${COPPICE_API_KEY:?set it in .env}
      COPPICE_TEMPORAL_UI_URL: http://127.0.0.1:8402
    ports: ['127.0.0.1:8400:8400']

  worker:
    <<: *coppice
    command: [worker]
    environment: *settings

  host-1:
    <<: *host
    command: [host, --host-id, host-1, --host-url, 'http://host-1:8403']
    environment: *settings
    volumes: ['host-1:/var/lib/coppice']

  host-2:
    <<: *host
    command: [host, --host-id, host-2, --host-url, 'http://host-2:8403']
    environment: *settings
    volumes: ['host-2:/var/lib/coppice']

volumes:
  postgres:
  s3:
  host-1:
  host-2:
