apiVersion: 1
providers:
  - name: gemmtune
    type: file
    options:
      path: /etc/grafana/provisioning/dashboards
