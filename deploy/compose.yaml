# One host: Redis, the service, the learner, Prometheus and Grafana. See docs/guides/deployment.md.
name: clickodds

x-hardened: &hardened
  read_only: true
  cap_drop: [ALL]
  security_opt: ["no-new-privileges:true"]

x-clickodds: &clickodds
  <<: *hardened
  build: ..
  tmpfs: [/tmp]
  environment:
    CLICKODDS_REDIS: redis://:${REDIS_PASSWORD:?set it in deploy/.env}@redis:6379
    CLICKODDS_ADMIN_TOKEN: ${CLICKODDS_ADMIN_TOKEN:?set it in deploy/.env}

services:
  redis:
    <<: *hardened
    image: redis:7.4-alpine
    user: redis
    # The configuration is read from standard input to keep the password off the command line.
    command:
      - sh
      - -c
      - |
        exec redis-server - <<END
        requirepass $$REDISCLI_AUTH
        appendonly yes
        END
    environment:
      REDISCLI_AUTH: ${REDIS_PASSWORD:?set it in deploy/.env}
    volumes: [redis:/data]
    healthcheck:
      test: [CMD-SHELL, redis-cli ping | grep -q PONG]
      interval: 2s
      retries: 30
    restart: unless-stopped

  publish:
    <<: *clickodds
    command: [publish, /model, --name, "${MODEL_NAME:-ctr}"]
    volumes:
      - type: bind
        source: ${MODEL:?set it to a model directory in deploy/.env}
        target: /model
        read_only: true
        bind: {create_host_path: false}
    healthcheck: {disable: true}
    depends_on:
      redis: {condition: service_healthy}

  clickodds:
    <<: *clickodds
    ports: ["127.0.0.1:8000:8000"]
    depends_on:
      publish: {condition: service_completed_successfully}
    stop_grace_period: 35s
    restart: unless-stopped

  learner:
    <<: *clickodds
    command: [learn]
    healthcheck: {disable: true}
    depends_on:
      publish: {condition: service_completed_successfully}
    restart: unless-stopped

  prometheus:
    <<: *hardened
    image: prom/prometheus:v3.5.0
    ports: ["127.0.0.1:9090:9090"]
    volumes:
      - ./prometheus:/etc/prometheus:ro
      - prometheus:/prometheus
    restart: unless-stopped

  grafana:
    <<: *hardened
    image: grafana/grafana:12.1.0
    ports: ["127.0.0.1:3000:3000"]
    environment:
      GF_SECURITY_ADMIN_PASSWORD: ${GRAFANA_PASSWORD:?set it in deploy/.env}
      GF_DASHBOARDS_DEFAULT_HOME_DASHBOARD_PATH: /etc/grafana/dashboards/clickodds.json
      GF_ANALYTICS_REPORTING_ENABLED: "false"
    tmpfs: [/tmp]
    volumes:
      - ./grafana/provisioning:/etc/grafana/provisioning:ro
      - ./grafana/dashboards:/etc/grafana/dashboards:ro
      - grafana:/var/lib/grafana
    restart: unless-stopped

volumes:
  grafana:
  prometheus:
  redis:
