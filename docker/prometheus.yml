# The config of the Prometheus in compose.yaml.
global:
  scrape_interval: 5s
  evaluation_interval: 15s

rule_files: [alerts.yml]

scrape_configs:
  # The rules in alerts.yml expect this job name.
  - job_name: usher
    authorization: {credentials_file: /tmp/admin-token}
    static_configs:
      - targets: ["gateway:8081"]
