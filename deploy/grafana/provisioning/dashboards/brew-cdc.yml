apiVersion: 1
providers:
  - name: brew-cdc
    type: file
    options:
      path: /etc/grafana/dashboards
