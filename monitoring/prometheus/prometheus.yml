global:
  scrape_interval: 15s

rule_files: [alerts.yml]

scrape_configs:
  - job_name: gemmtune
    authorization:
      credentials_file: /run/secrets/read_token
    static_configs:
      - targets: [api:8051]
