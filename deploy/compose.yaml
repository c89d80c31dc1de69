# Settings go in deploy/.env, which needs GPUDECK_URL and POSTGRES_PASSWORD. See docs/production.md.
name: gpudeck

x-gpudeck: &gpudeck
  build:
    context: ..
    dockerfile: deploy/Dockerfile
  init: true
  restart: unless-stopped
  env_file: .env
  environment:
    GPUDECK_URL: ${GPUDECK_URL:?put the address that people will use in deploy/.env}
    DATABASE_URL: postgresql://gpudeck@postgres/gpudeck
    PGPASSWORD: ${POSTGRES_PASSWORD:?put a new random password in deploy/.env}
    REDIS_URL: redis://redis:6379/0
  volumes:
    - home:/var/lib/gpudeck # the keys, which every process must share
  depends_on:
    postgres: { condition: service_healthy }
    redis: { condition: service_healthy }

services:
  web:
    <<: *gpudeck
    command: [web, --host, 0.0.0.0]
    ports: ["127.0.0.1:8000:8000"] # for a proxy on this host
    healthcheck:
      test: [CMD, python, -c, "import urllib.request as web; web.urlopen('http://127.0.0.1:8000/healthz')"]
      start_period: 60s

  beat:
    <<: *gpudeck
    command: [beat]

  worker-polls:
    <<: *gpudeck
    command: [worker, --queue, polls]

  worker-actions:
    <<: *gpudeck
    command: [worker, --queue, actions]
    stop_grace_period: 90s # an action that is cut short can end as unknown

  postgres:
    image: postgres:15
    restart: unless-stopped
    shm_size: 256m
    environment:
      POSTGRES_USER: gpudeck
      POSTGRES_PASSWORD: ${POSTGRES_PASSWORD:?put a new random password in deploy/.env}
    volumes:
      - database:/var/lib/postgresql/data
    healthcheck:
      test: [CMD, pg_isready, --host, 127.0.0.1, --username, gpudeck]
      interval: 5s
      retries: 24

  redis:
    image: redis:7
    restart: unless-stopped
    command: [redis-server, --save, ""] # the database holds the work, so a lost message is sent again
    healthcheck:
      test: [CMD, redis-cli, ping]
      interval: 5s

volumes:
  home:
  database:
