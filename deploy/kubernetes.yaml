# Core on Kubernetes 1.30 or newer. docs/operations.md explains the figures.
#   kubectl create secret generic core --from-literal=api-key=KEY
#   kubectl apply -f deploy/kubernetes.yaml
apiVersion: apps/v1
kind: Deployment
metadata:
  name: core
  labels:
    app.kubernetes.io/name: core
spec:
  replicas: 2
  progressDeadlineSeconds: 2400  # longer than the start-up probe allows
  strategy:
    rollingUpdate:  # one pod at a time, so that an update needs no spare GPU
      maxSurge: 0
      maxUnavailable: 1
  selector:
    matchLabels:
      app.kubernetes.io/name: core
  template:
    metadata:
      labels:
        app.kubernetes.io/name: core
    spec:
      terminationGracePeriodSeconds: 150  # the preStop sleep, --shutdown-timeout, and time to exit
      automountServiceAccountToken: false
      enableServiceLinks: false  # or the Service below would set CORE_PORT, which Core reads
      containers:
        - name: core
          image: registry.example.com/core:cuda  # build it from docker/, and push it to your own
          args:
            - serve
            - HuggingFaceTB/SmolLM2-135M-Instruct
            - --host=0.0.0.0
            - --port=8000
            - --shutdown-timeout=120
            - --log-format=json
          env:
            - name: CORE_API_KEY
              valueFrom:
                secretKeyRef: {name: core, key: api-key}
            - name: HF_TOKEN
              valueFrom:
                secretKeyRef: {name: core, key: hf-token, optional: true}
          ports:
            - {name: http, containerPort: 8000}
          resources:
            requests:
              cpu: "4"
              memory: 16Gi
            limits:
              nvidia.com/gpu: 1  # amd.com/gpu for the ROCm image
          # The port refuses connections until the model is ready. This allows 30 minutes.
          startupProbe:
            httpGet: {path: /health, port: http}
            periodSeconds: 5
            timeoutSeconds: 5
            failureThreshold: 360
          # /health passes while Core restarts its own engine, which keeps the open requests.
          livenessProbe:
            httpGet: {path: /health, port: http}
            periodSeconds: 10
            timeoutSeconds: 10
            failureThreshold: 6
          # /ready fails meanwhile, so that new requests go to other pods.
          readinessProbe:
            httpGet: {path: /ready, port: http}
            periodSeconds: 2
            timeoutSeconds: 5
            failureThreshold: 2
          lifecycle:
            preStop:  # Core refuses requests from SIGTERM on, so first let proxies drop the pod
              sleep: {seconds: 10}
          securityContext:
            allowPrivilegeEscalation: false
            capabilities: {drop: [ALL]}
          volumeMounts:
            - {name: cache, mountPath: /root/.cache}
            - {name: shared-memory, mountPath: /dev/shm}
      volumes:
        - name: cache  # with a persistent volume, a new pod reuses downloads and compiled kernels
          emptyDir: {}
        - name: shared-memory  # for collectives between GPUs
          emptyDir: {medium: Memory, sizeLimit: 16Gi}
---
apiVersion: v1
kind: Service
metadata:
  name: core
  labels:
    app.kubernetes.io/name: core
spec:
  selector:
    app.kubernetes.io/name: core
  ports:
    - {name: http, port: 8000, targetPort: http}
---
apiVersion: policy/v1
kind: PodDisruptionBudget
metadata:
  name: core
  labels:
    app.kubernetes.io/name: core
spec:
  maxUnavailable: 1
  unhealthyPodEvictionPolicy: AlwaysAllow
  selector:
    matchLabels:
      app.kubernetes.io/name: core
