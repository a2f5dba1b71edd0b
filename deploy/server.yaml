# Two replicas behind a plain Service. docs/guide/deploying.md says what to change.
apiVersion: apps/v1
kind: Deployment
metadata:
  name: everyarch
spec:
  replicas: 2
  strategy:
    # A cluster may have no spare card for one more replica.
    rollingUpdate: { maxSurge: 0, maxUnavailable: 1 }
  selector:
    matchLabels: { app: everyarch }
  template:
    metadata:
      labels: { app: everyarch }
      annotations:
        prometheus.io/scrape: "true"
        prometheus.io/port: "8000"
    spec:
      # The preStop sleep, then --shutdown-timeout, then five seconds to exit.
      terminationGracePeriodSeconds: 130
      automountServiceAccountToken: false
      securityContext:
        runAsNonRoot: true
        fsGroup: 10001
        seccompProfile: { type: RuntimeDefault }
      containers:
        - name: server
          image: everyarch:0.1.0
          args: [HuggingFaceTB/SmolLM2-360M-Instruct, --shutdown-timeout=110]
          env:
            - name: VLLM_API_KEY
              valueFrom:
                secretKeyRef: { name: everyarch, key: api-key }
            - name: HF_TOKEN
              valueFrom:
                secretKeyRef: { name: everyarch, key: hf-token, optional: true }
          ports:
            - { name: http, containerPort: 8000 }
          resources:
            requests: { cpu: "2", memory: 4Gi }
            limits: { nvidia.com/gpu: 1 }
          # Half an hour to download and load the model.
          startupProbe:
            httpGet: { path: /health, port: http }
            periodSeconds: 2
            failureThreshold: 900
          readinessProbe:
            httpGet: { path: /health, port: http }
            periodSeconds: 2
            timeoutSeconds: 5
          livenessProbe:
            httpGet: { path: /health, port: http }
            periodSeconds: 10
            timeoutSeconds: 10
          lifecycle:
            # Proxies learn that a pod is going a little after it does, and SIGTERM closes the port.
            preStop:
              sleep: { seconds: 15 }
          securityContext:
            allowPrivilegeEscalation: false
            capabilities: { drop: [ALL] }
          volumeMounts:
            - { name: cache, mountPath: /cache }
      volumes:
        - name: cache
          emptyDir: {}
---
apiVersion: v1
kind: Service
metadata:
  name: everyarch
spec:
  selector: { app: everyarch }
  ports:
    - { name: http, port: 8000, targetPort: http }
---
apiVersion: policy/v1
kind: PodDisruptionBudget
metadata:
  name: everyarch
spec:
  maxUnavailable: 1
  selector:
    matchLabels: { app: everyarch }
