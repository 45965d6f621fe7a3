# The server on the CPU, with Prometheus and Grafana, all on this machine's loopback:
#   MODEL=demo docker compose -f deploy/compose/compose.yaml up --build
name: rewardserve
services:
  rewardserve:
    image: rewardserve:0.1.0.dev0-cpu
    build:
      context: ../..
      dockerfile: deploy/Dockerfile
      args: {DEVICE: cpu}
    command: [serve, "${MODEL:-demo}"]
    environment:
      HF_TOKEN:
      # With no key, it answers only to localhost, to addresses, and to the name that Prometheus uses.
      REWARDSERVE_ALLOWED_HOSTS: rewardserve
      REWARDSERVE_STATE_DIR: /state
    ports: ["127.0.0.1:8000:8000"]
    volumes: [cache:/cache, state:/state]
    init: true
    shm_size: 1gb
    stop_grace_period: 60s
    restart: unless-stopped
    healthcheck:
      test: [CMD, python, -c, "import urllib.request; urllib.request.urlopen('http://127.0.0.1:8000/ready')"]
      interval: 15s
      timeout: 10s
      start_period: 30m

  prometheus:
    image: prom/prometheus:v3.5.0
    ports: ["127.0.0.1:9090:9090"]
    volumes:
      - ./prometheus.yaml:/etc/prometheus/prometheus.yml:ro
      - ../helm/rewardserve/files/alerts.yaml:/etc/prometheus/alerts.yaml:ro
      - prometheus:/prometheus
    restart: unless-stopped

  grafana:
    image: grafana/grafana:12.1.0
    environment:
      GF_AUTH_ANONYMOUS_ENABLED: "true"
      GF_SECURITY_DISABLE_INITIAL_ADMIN_CREATION: "true"
      GF_ANALYTICS_REPORTING_ENABLED: "false"
      GF_DASHBOARDS_DEFAULT_HOME_DASHBOARD_PATH: /etc/grafana/dashboards/rewardserve.json
    ports: ["127.0.0.1:3000:3000"]
    volumes:
      - ./grafana-datasource.yaml:/etc/grafana/provisioning/datasources/prometheus.yaml:ro
      - ./grafana-dashboards.yaml:/etc/grafana/provisioning/dashboards/rewardserve.yaml:ro
      - ../helm/rewardserve/files/dashboard.json:/etc/grafana/dashboards/rewardserve.json:ro
    restart: unless-stopped

volumes:
  cache:
  state:
  prometheus:
