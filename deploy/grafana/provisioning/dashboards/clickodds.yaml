apiVersion: 1
providers:
  - name: clickodds
    type: file
    options:
      path: /etc/grafana/dashboards
