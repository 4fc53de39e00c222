# vLLM with the watcher beside it. docs/deploy.md says what to change.
apiVersion: apps/v1
kind: Deployment
metadata:
  name: vllm
spec:
  replicas: 2
  selector:
    matchLabels: { app: vllm }
  template:
    metadata:
      labels: { app: vllm }
    spec:
      # A Service named vllm or stepwatch would otherwise set VLLM_PORT or STEPWATCH_PORT to a URL.
      enableServiceLinks: false
      automountServiceAccountToken: false
      # The watcher's user must be able to write the record.
      securityContext: { fsGroup: 10001, fsGroupChangePolicy: OnRootMismatch }
      initContainers:
        # A sidecar: it starts before vLLM and stops after it.
        - name: stepwatch
          restartPolicy: Always
          image: stepwatch-watch:0.1.0
          args:
            - watch
            - --listen=127.0.0.1:7070
            - --port=7080
            - --slo=ttft<500ms@99%
            - --slo=itl<50ms@99%
            - --record=/record
          env:
            - name: POD_NAME
              valueFrom:
                fieldRef: { fieldPath: metadata.name }
            - name: STEPWATCH_API_KEY
              valueFrom:
                secretKeyRef: { name: stepwatch, key: api-key }
          ports:
            - { name: stepwatch, containerPort: 7080 }
          # Not /health: that is vLLM's state, and a restart would lose the watcher's account of it.
          livenessProbe:
            httpGet: { path: /live, port: stepwatch }
            periodSeconds: 10
          resources:
            requests: { cpu: 250m, memory: 256Mi }
          securityContext:
            runAsNonRoot: true
            allowPrivilegeEscalation: false
            readOnlyRootFilesystem: true
            capabilities: { drop: [ALL] }
          volumeMounts:
            - { name: record, mountPath: /record, subPathExpr: $(POD_NAME) }
      containers:
        - name: vllm
          # vLLM's image, with this repository's python/ installed.
          image: vllm-stepwatch:0.36.0
          command: [vllm, serve, Qwen/Qwen3.5-4B, --tensor-parallel-size=2]
          env:
            - { name: STEPWATCH_ADDR, value: "127.0.0.1:7070" }
            - name: STEPWATCH_API_KEY
              valueFrom:
                secretKeyRef: { name: stepwatch, key: api-key }
          ports:
            - { name: http, containerPort: 8000 }
          readinessProbe:
            httpGet: { path: /health, port: http }
          resources:
            limits: { nvidia.com/gpu: 2 }
          volumeMounts:
            - { name: shared-memory, mountPath: /dev/shm }
      volumes:
        - name: record
          persistentVolumeClaim: { claimName: stepwatch-records }
        - name: shared-memory
          emptyDir: { medium: Memory, sizeLimit: 2Gi }
---
# Each pod has a folder here, which outlives it. The storage class must be one that several nodes can mount.
apiVersion: v1
kind: PersistentVolumeClaim
metadata:
  name: stepwatch-records
spec:
  accessModes: [ReadWriteMany]
  resources:
    requests: { storage: 20Gi }
---
# Needs the Prometheus Operator.
apiVersion: monitoring.coreos.com/v1
kind: PodMonitor
metadata:
  name: vllm-stepwatch
spec:
  selector:
    matchLabels: { app: vllm }
  podMetricsEndpoints:
    - { port: stepwatch, path: /metrics, interval: 5s }
