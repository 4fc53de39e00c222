# prometheus --config.file deploy/prometheus/prometheus.yml
global:
  scrape_interval: 5s
  evaluation_interval: 15s

rule_files:
  - records.yml
  - alerts.yml

scrape_configs:
  # /metrics needs no API key. SLOs are judged over all the replicas of a job.
  - job_name: stepwatch
    static_configs:
      - targets: ["127.0.0.1:8000"]
