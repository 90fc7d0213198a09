# For the Compose file's cluster. Elsewhere, name each process's COPPICE_MONITOR_PORT, and keep the job's name.
global:
  scrape_interval: 15s
  evaluation_interval: 15s
rule_files: [alerts.yaml]
scrape_configs:
  - job_name: coppice
    static_configs:
      - targets: ['api:9400', 'worker:9400', 'host-1:9400', 'host-2:9400']
