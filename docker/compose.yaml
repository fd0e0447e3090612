# Runs a gateway, three simulated workers and Prometheus, with no GPU. Run these in this folder:
#
#   docker compose up --detach
#   docker compose run --rm load                 # a load test; flags of `usher load` may follow
#   docker compose exec gateway usher status
#   docker compose down --volumes
#
# The gateway is at http://127.0.0.1:8080, its dashboard at port 8081, and Prometheus at port 9090.
# Clients use "demo" as both the model and the API key. The dashboard's password is the admin token,
# "demo-admin".
#
# Before you let anyone else reach these ports, set USHER_API_KEY, USHER_JOIN_TOKEN and
# USHER_ADMIN_TOKEN, in the environment or in a file `.env` in this folder.

x-confined: &confined
  read_only: true
  cap_drop: [ALL]
  security_opt: ["no-new-privileges:true"]

x-usher: &usher
  <<: *confined
  image: ${USHER_IMAGE:-usher}
  pull_policy: never

services:
  gateway:
    <<: *usher
    build:
      context: ..
      dockerfile: docker/Dockerfile
      args: [BUILD_IMAGE, RUN_IMAGE]
    # For more endpoints or keys, mount a config file and name it in USHER_CONFIG.
    command: serve --listen 0.0.0.0:8080 --admin-listen 0.0.0.0:8081 --endpoint ${USHER_ENDPOINT:-demo}
    environment:
      USHER_API_KEY: ${USHER_API_KEY:-demo}
      USHER_JOIN_TOKEN: ${USHER_JOIN_TOKEN:-demo-join}
      USHER_ADMIN_TOKEN: ${USHER_ADMIN_TOKEN:-demo-admin}
    ports:
      - 127.0.0.1:${USHER_PORT:-8080}:8080
      - 127.0.0.1:${USHER_ADMIN_PORT:-8081}:8081
    volumes:
      - state:/var/lib/usher
    healthcheck:
      test: [CMD, usher, status]
      interval: 3s
      start_period: 30s
    restart: unless-stopped
    # On a stop, the gateway gives open streams two minutes to finish, and its state 40 s to take the last usage.
    stop_grace_period: 170s

  worker:
    <<: *usher
    # Each worker is a sidecar that starts a simulated engine. On some systems the host cannot reach
    # a container's address, so --relay sends clients to the worker through the gateway.
    command: >-
      worker --gateway http://gateway:8080 --relay --price 0.80 --engine http://127.0.0.1:8000
      -- usher engine --listen 127.0.0.1:8000
    environment:
      USHER_ENDPOINT: ${USHER_ENDPOINT:-demo}
      USHER_JOIN_TOKEN: ${USHER_JOIN_TOKEN:-demo-join}
    deploy:
      replicas: 3
    depends_on:
      gateway: {condition: service_healthy}
    healthcheck:
      # The image has no curl, so bash calls the sidecar's /readyz.
      test:
        - CMD
        - bash
        - -c
        - exec 3<>/dev/tcp/127.0.0.1/9001 && printf 'GET /readyz HTTP/1.0\r\n\r\n' >&3 && grep -q '^HTTP/1.. 200' <&3
      interval: 3s
      start_period: 30s
    restart: unless-stopped
    stop_grace_period: 170s

  load:
    <<: *usher
    profiles: [load]
    entrypoint: usher load --gateway http://gateway:8080
    command: --concurrency 24 --requests 200
    environment:
      USHER_ENDPOINT: ${USHER_ENDPOINT:-demo}
      USHER_API_KEY: ${USHER_API_KEY:-demo}

  prometheus:
    <<: *confined
    image: ${PROMETHEUS_IMAGE:-prom/prometheus:v3.5.0}
    # Prometheus cannot read a token from a variable, so write the admin token to a file first.
    entrypoint:
      - sh
      - -c
      - printf %s "$$USHER_ADMIN_TOKEN" >/tmp/admin-token && exec prometheus "$$@"
      - prometheus
    command: --config.file=/etc/prometheus/prometheus.yml --storage.tsdb.path=/prometheus
    environment:
      USHER_ADMIN_TOKEN: ${USHER_ADMIN_TOKEN:-demo-admin}
    ports:
      - 127.0.0.1:${PROMETHEUS_PORT:-9090}:9090
    volumes:
      - ./prometheus.yml:/etc/prometheus/prometheus.yml:ro
      - ../config/alerts.yml:/etc/prometheus/alerts.yml:ro
      - metrics:/prometheus
    tmpfs: [/tmp]
    healthcheck:
      test: [CMD, promtool, query, instant, "http://127.0.0.1:9090", up]
      interval: 5s
      start_period: 30s
    restart: unless-stopped

volumes:
  state:
  metrics:
