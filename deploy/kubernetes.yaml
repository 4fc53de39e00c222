# Replicas of one model, each with two GPUs. docs/deploy.md says what to change.
apiVersion: apps/v1
kind: Deployment
metadata:
  name: stepwatch
spec:
  replicas: 2
  selector:
    matchLabels: { app: stepwatch }
  template:
    metadata:
      labels: { app: stepwatch }
      annotations:
        prometheus.io/scrape: "true"
        prometheus.io/port: "8000"
    spec:
      # The Service below would otherwise set STEPWATCH_PORT to a URL.
      enableServiceLinks: false
      automountServiceAccountToken: false
      # Longer than the pause before SIGTERM and --drain-timeout together.
      terminationGracePeriodSeconds: 75
      securityContext:
        runAsNonRoot: true
        fsGroup: 10001
        seccompProfile: { type: RuntimeDefault }
      containers:
        - name: stepwatch
          image: stepwatch:0.1.0
          args:
            - serve
            - --model=Qwen/Qwen3.5-4B
            - --device=cuda
            - --tp=2
            - --slo=ttft<500ms@99%
            - --slo=itl<50ms@99%
            - --drain-timeout=60s
            - --log-format=json
            # The endpoint picker reads the load under vLLM's names.
            - --vllm-metrics
          env:
            - name: STEPWATCH_API_KEY
              valueFrom:
                secretKeyRef: { name: stepwatch, key: api-key }
            - name: HF_TOKEN
              valueFrom:
                secretKeyRef: { name: stepwatch, key: hf-token, optional: true }
          ports:
            - { name: http, containerPort: 8000 }
          # /live answers during the download and the load, so there is no startup probe.
          livenessProbe:
            httpGet: { path: /live, port: http }
            periodSeconds: 10
          readinessProbe:
            httpGet: { path: /health, port: http }
            periodSeconds: 2
          lifecycle:
            # Routers learn of a deletion late, and a draining server refuses what they still send.
            preStop:
              sleep: { seconds: 5 }
          resources:
            # Two cores for the server and one for each rank, which polls between steps.
            requests: { cpu: "4", memory: 16Gi }
            limits: { nvidia.com/gpu: 2 }
          securityContext:
            allowPrivilegeEscalation: false
            readOnlyRootFilesystem: true
            capabilities: { drop: [ALL] }
          volumeMounts:
            - { name: cache, mountPath: /cache }
            - { name: shared-memory, mountPath: /dev/shm }
      volumes:
        - name: cache
          emptyDir: {}
        # For NCCL between GPUs that have no direct link.
        - name: shared-memory
          emptyDir: { medium: Memory, sizeLimit: 1Gi }
---
apiVersion: v1
kind: Service
metadata:
  name: stepwatch
spec:
  selector: { app: stepwatch }
  ports:
    - { name: http, port: 8000, targetPort: http }
---
# Needs the Prometheus Operator. The interval is shorter than --exit-grace, so a hang is scraped before the exit.
# The alerts are in prometheus-rule.yaml.
apiVersion: monitoring.coreos.com/v1
kind: PodMonitor
metadata:
  name: stepwatch
spec:
  selector:
    matchLabels: { app: stepwatch }
  podMetricsEndpoints:
    - { port: http, path: /metrics, interval: 5s }
---
# Needs the Gateway API Inference Extension, and an endpoint picker behind the Service stepwatch-epp.
apiVersion: inference.networking.k8s.io/v1
kind: InferencePool
metadata:
  name: stepwatch
spec:
  selector:
    matchLabels: { app: stepwatch }
  targetPorts:
    - number: 8000
  endpointPickerRef:
    name: stepwatch-epp
    port: { number: 9002 }
    failureMode: FailOpen
