global:
  scrape_interval: 15s
  evaluation_interval: 15s
rule_files: [alerts.yaml]
scrape_configs:
  - job_name: rewardserve
    static_configs:
      - targets: ["rewardserve:8000"]
