apiVersion: apps/v1
kind: DaemonSet
metadata: { name: host }
spec:
  selector:
    matchLabels: { app: coppice-host }
  updateStrategy:
    rollingUpdate: { maxUnavailable: 1 }
  template:
    metadata:
      labels: { app: coppice-host }
      annotations: { prometheus.io/scrape: 'true', prometheus.io/port: '9400' }
    spec:
      nodeSelector: { coppice-host: 'true' }
      tolerations:
        - { key: coppice-host, operator: Exists, effect: NoSchedule }
      # An eviction would end every VM on the node. The kubelet evicts no pod of this class.
      priorityClassName: system-node-critical
      # The drain below, and then time to pause and upload whatever found no other host.
      terminationGracePeriodSeconds: 900
      # Kubernetes would set variables such as COPPICE_PORT for services, which Coppice would take as settings.
      enableServiceLinks: false
      automountServiceAccountToken: false
      containers:
        - name: host
          image: coppice
          args: [host]
          envFrom:
            - configMapRef: { name: settings }
            - secretRef: { name: secrets }
          readinessProbe:
            httpGet: { path: /readyz, port: 9400 }
            timeoutSeconds: 5
          # No liveness probe: the container restarts its own worker, and restarting the container would end every VM.
          env:
            - name: POD_IP
              valueFrom: { fieldRef: { fieldPath: status.podIP } }
            - name: COPPICE_HOST_ID
              valueFrom: { fieldRef: { fieldPath: spec.nodeName } }
            - { name: COPPICE_HOST_URL, value: 'http://$(POD_IP):8403' }
            - { name: COPPICE_DRAIN_SECONDS, value: '600' }
            # Or a node without KVM would emulate, slowly and with no security boundary.
            - { name: COPPICE_VMM, value: firecracker }
          # For the host's own processes, since on cgroup v2 VMs are outside the pod. A limit would not bound them.
          resources:
            requests: { cpu: '1', memory: 2Gi }
          # For KVM, FUSE, namespaces, cgroups and nftables.
          securityContext: { privileged: true }
          volumeMounts:
            - { name: data, mountPath: /var/lib/coppice }
      volumes:
        - name: data
          hostPath: { path: /var/lib/coppice, type: DirectoryOrCreate }
---
# Some clusters admit pods of that class only in a namespace that has a quota for them.
apiVersion: v1
kind: ResourceQuota
metadata: { name: hosts }
spec:
  hard: { pods: '5000' }
  scopeSelector:
    matchExpressions:
      - { scopeName: PriorityClass, operator: In, values: [system-node-critical] }
