# One learner is active for each model. Further replicas would stand by and take over its lease.
apiVersion: apps/v1
kind: Deployment
metadata:
  name: clickodds-learner
spec:
  replicas: 1
  selector:
    matchLabels: {app.kubernetes.io/name: clickodds-learner}
  template:
    metadata:
      labels: {app.kubernetes.io/name: clickodds-learner}
    spec:
      # A Service named clickodds would otherwise set CLICKODDS_PORT=tcp://...
      enableServiceLinks: false
      automountServiceAccountToken: false
      securityContext:
        runAsNonRoot: true
        runAsUser: 10001
        runAsGroup: 10001
        seccompProfile: {type: RuntimeDefault}
      containers:
        - name: learner
          image: clickodds
          args: [learn]
          envFrom:
            - secretRef: {name: clickodds}
          resources:
            requests: {cpu: "1", memory: 2Gi, ephemeral-storage: 1Gi}
            limits: {memory: 2Gi}
          securityContext:
            readOnlyRootFilesystem: true
            allowPrivilegeEscalation: false
            capabilities:
              drop: [ALL]
          volumeMounts:
            - {name: tmp, mountPath: /tmp}
      volumes:
        - {name: tmp, emptyDir: {}}
