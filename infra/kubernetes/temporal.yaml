# One Temporal server on your PostgreSQL. If you have a Temporal, leave this out and give it temporal-settings.yaml.
apiVersion: apps/v1
kind: Deployment
metadata: { name: temporal }
spec:
  strategy: { type: Recreate }
  selector:
    matchLabels: { app: temporal }
  template:
    metadata:
      labels: { app: temporal }
    spec:
      enableServiceLinks: false
      # Here, and not in a Job of its own, so that no release of the server starts before its schema is there.
      initContainers:
        - name: schema
          image: temporalio/admin-tools:1.30.1
          command: [sh, /etc/coppice/temporal-setup.sh, schema]
          envFrom:
            - secretRef: { name: postgres }
          env:
            - { name: DB, value: postgres12 }
            - { name: DB_PORT, value: '5432' }
          volumeMounts:
            - { name: settings, mountPath: /etc/coppice }
      containers:
        - name: temporal
          image: temporalio/server:1.30.1
          envFrom:
            - secretRef: { name: postgres }
          env:
            - { name: DB, value: postgres12 }
            - { name: DB_PORT, value: '5432' }
            # A database keeps the number that it was first started with.
            - { name: NUM_HISTORY_SHARDS, value: '512' }
            - { name: DYNAMIC_CONFIG_FILE_PATH, value: /etc/coppice/temporal-settings.yaml }
          resources:
            requests: { cpu: '1', memory: 2Gi }
          volumeMounts:
            - { name: settings, mountPath: /etc/coppice }
      volumes:
        - name: settings
          configMap: { name: temporal-settings }
---
apiVersion: batch/v1
kind: Job
metadata: { name: temporal-namespace }
spec:
  # A Job cannot be changed, so it must be gone by the next apply.
  ttlSecondsAfterFinished: 60
  template:
    spec:
      restartPolicy: OnFailure
      enableServiceLinks: false
      containers:
        - name: namespace
          image: temporalio/admin-tools:1.30.1
          command: [sh, /etc/coppice/temporal-setup.sh, namespace]
          env:
            - { name: TEMPORAL_ADDRESS, value: 'temporal:7233' }
            - { name: DEFAULT_NAMESPACE_RETENTION, value: 72h }
          volumeMounts:
            - { name: settings, mountPath: /etc/coppice }
      volumes:
        - name: settings
          configMap: { name: temporal-settings }
---
apiVersion: v1
kind: Service
metadata: { name: temporal }
spec:
  selector: { app: temporal }
  ports: [{ name: grpc, port: 7233 }]
