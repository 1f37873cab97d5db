apiVersion: apps/v1
kind: Deployment
metadata:
  name: clickodds
spec:
  selector:
    matchLabels: {app.kubernetes.io/name: clickodds}
  strategy:
    rollingUpdate: {maxUnavailable: 0, maxSurge: 25%}
  template:
    metadata:
      labels: {app.kubernetes.io/name: clickodds}
      annotations:
        prometheus.io/scrape: "true"
        prometheus.io/port: "8000"
    spec:
      # A Service named clickodds would otherwise set CLICKODDS_PORT=tcp://...
      enableServiceLinks: false
      automountServiceAccountToken: false
      # 10 s to drain, 20 s for in-flight requests, and 10 s to flush the prediction log.
      terminationGracePeriodSeconds: 45
      securityContext:
        runAsNonRoot: true
        runAsUser: 10001
        runAsGroup: 10001
        seccompProfile: {type: RuntimeDefault}
      topologySpreadConstraints:
        - topologyKey: kubernetes.io/hostname
          maxSkew: 1
          whenUnsatisfiable: ScheduleAnyway
          labelSelector:
            matchLabels: {app.kubernetes.io/name: clickodds}
      containers:
        - name: clickodds
          image: clickodds
          ports:
            - {name: http, containerPort: 8000}
          envFrom:
            - secretRef: {name: clickodds}
          env:
            # One worker per requested core. No CPU limit: throttling would miss auction deadlines.
            - name: CLICKODDS_WORKERS
              valueFrom:
                resourceFieldRef: {resource: requests.cpu}
            # Connections keep arriving until every node has removed the pod from the Service.
            - {name: CLICKODDS_DRAIN_SECONDS, value: "10"}
          resources:
            requests: {cpu: "2", memory: 2Gi, ephemeral-storage: 1Gi}
            limits: {memory: 2Gi}
          startupProbe:
            httpGet: {path: /health/ready, port: http}
            periodSeconds: 2
            failureThreshold: 150
          readinessProbe:
            httpGet: {path: /health/ready, port: http}
            periodSeconds: 5
            timeoutSeconds: 2
          livenessProbe:
            httpGet: {path: /health/live, port: http}
            timeoutSeconds: 5
            failureThreshold: 6
          securityContext:
            readOnlyRootFilesystem: true
            allowPrivilegeEscalation: false
            capabilities:
              drop: [ALL]
          volumeMounts:
            - {name: tmp, mountPath: /tmp}
      volumes:
        - {name: tmp, emptyDir: {}}
