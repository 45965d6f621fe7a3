apiVersion: 1
providers:
  - {name: rewardserve, type: file, options: {path: /etc/grafana/dashboards}}
