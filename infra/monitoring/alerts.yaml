# docs/observability.md says what to do about each.
groups:
  - name: coppice
    rules:
      - alert: CoppiceProcessDown
        expr: >-
          up{job="coppice"} == 0
        for: 3m
        labels: { severity: critical }
        annotations:
          summary: '{{ $labels.instance }} does not answer.'
      - alert: CoppiceNotReady
        expr: >-
          coppice_ready{check!="lease"} == 0
        for: 3m
        labels: { severity: critical }
        annotations:
          summary: '{{ $labels.instance }} fails its check of {{ $labels.check }}.'
      - alert: CoppiceStoreUnreachable
        expr: >-
          absent(coppice_hosts)
        for: 3m
        labels: { severity: critical }
        annotations:
          summary: 'No control worker can read the fleet from the store.'
      - alert: CoppiceNoHostReady
        expr: >-
          max(coppice_hosts{state="ready"}) == 0
        for: 3m
        labels: { severity: critical }
        annotations:
          summary: 'No host takes sandboxes.'
      - alert: CoppiceHostGone
        expr: >-
          max by (state) (coppice_hosts{state=~"silent|lost"}) > 0
        for: 5m
        labels: { severity: warning }
        annotations:
          summary: '{{ $value }} host(s) are {{ $labels.state }}. `coppice hosts` names them.'
      - alert: CoppiceLeaseLapsed
        expr: >-
          coppice_lease_held == 0
        for: 1m
        labels: { severity: critical }
        annotations:
          summary: '{{ $labels.instance }} has no lease, and its VMs are frozen.'
      - alert: CoppiceSandboxLost
        expr: >-
          increase(coppice_recoveries_total{outcome="lost"}[15m]) > 0
        labels: { severity: critical }
        annotations:
          summary: 'A sandbox lost its VM and had no checkpoint.'
      - alert: CoppiceSandboxesRollingBack
        expr: >-
          sum(increase(coppice_recoveries_total{outcome="rolled_back"}[15m])) > 10
        labels: { severity: warning }
        annotations:
          summary: 'Many sandboxes have gone back to their checkpoints.'
      - alert: CoppiceUploadsFallingBehind
        expr: >-
          coppice_not_durable_bytes > 2 ^ 30 and deriv(coppice_not_durable_bytes[10m]) > 0
        for: 15m
        labels: { severity: warning }
        annotations:
          summary: 'More and more work is only on {{ $labels.instance }}.'
      - alert: CoppiceTransfersFailing
        expr: >-
          sum by (instance, direction) (rate(coppice_transfer_failures_total[5m])) > 0
        for: 10m
        labels: { severity: warning }
        annotations:
          summary: '{{ $labels.instance }} keeps failing to move snapshots ({{ $labels.direction }}).'
      - alert: CoppiceDiskFillingUp
        expr: >-
          coppice_disk_free_bytes / coppice_disk_size_bytes < 0.05 or (coppice_disk_free_bytes / coppice_disk_size_bytes < 0.3 and predict_linear(coppice_disk_free_bytes[30m], 4 * 3600) < 0)
        for: 10m
        labels: { severity: warning }
        annotations:
          summary: 'The disk of {{ $labels.instance }} is nearly full, or will be within four hours.'
      - alert: CoppiceDiskFull
        expr: >-
          coppice_vms_waiting_for_disk > 0
        for: 30s
        labels: { severity: critical }
        annotations:
          summary: 'Guests on {{ $labels.instance }} wait for room on its disk, and will be ended.'
      - alert: CoppiceMemoryRunningOut
        expr: >-
          sum(coppice_memory_used_bytes) / sum(coppice_memory_capacity_bytes) > 0.85
        for: 10m
        labels: { severity: warning }
        annotations:
          summary: 'The fleet uses over 85% of its memory.'
      - alert: CoppiceCreatesWaiting
        expr: >-
          sum(coppice_creates_waiting) > 0
        for: 10m
        labels: { severity: warning }
        annotations:
          summary: 'Creates keep waiting for room.'
      - alert: CoppiceWorkersFallingBehind
        expr: >-
          histogram_quantile(0.95, sum by (le, role) (rate(coppice_activity_wait_seconds_bucket[5m]))) > 2.5
        for: 10m
        labels: { severity: warning }
        annotations:
          summary: 'Activities of the role {{ $labels.role }} wait long for a worker.'
      - alert: CoppiceCallsFailing
        expr: >-
          sum(rate(coppice_api_seconds_count{status=~"5.."}[5m])) / sum(rate(coppice_api_seconds_count[5m])) > 0.05
        for: 5m
        labels: { severity: critical }
        annotations:
          summary: 'Over 5% of control calls fail.'
      - alert: CoppiceWorkKeepsFailing
        expr: >-
          sum by (work, cause) (rate(coppice_retries_total[10m])) > 0
        for: 30m
        labels: { severity: warning }
        annotations:
          summary: '{{ $labels.work }} keeps failing with {{ $labels.cause }}.'
      - alert: CoppiceUnreadableRecord
        # A series appears only with its first count, which `increase` alone would miss.
        expr: >-
          increase(coppice_unreadable_records_total[15m]) > 0 or (coppice_unreadable_records_total > 0 unless coppice_unreadable_records_total offset 15m)
        labels: { severity: warning }
        annotations:
          summary: 'The store has a damaged or newer record ({{ $labels.kind }}).'
