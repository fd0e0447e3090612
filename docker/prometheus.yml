global:
  scrape_interval: 5s
  evaluation_interval: 15s

rule_files: [alerts.yml]

scrape_configs:
  # The rules expect this name.
  - job_name: usher
    authorization: {credentials_file: /tmp/admin-token}
    static_configs:
      - targets: ["gateway:8081"]
