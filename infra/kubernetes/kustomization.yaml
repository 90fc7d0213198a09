# docs/deployment.md says what to change here, and which secret to make first.
apiVersion: kustomize.config.k8s.io/v1beta1
kind: Kustomization
namespace: coppice
resources: [control.yaml, hosts.yaml, temporal.yaml]
images:
  - name: coppice
    newTag: latest
configMapGenerator:
  - name: settings
    literals:
      - COPPICE_TEMPORAL_ADDRESS=temporal:7233
      - COPPICE_STORE=s3://coppice/data
      - COPPICE_S3_ENDPOINT=http://s3:8333
      - COPPICE_LISTEN=0.0.0.0
      - COPPICE_MONITOR_PORT=9400
  - name: temporal-settings
    files: [temporal-settings.yaml, temporal-setup.sh]
