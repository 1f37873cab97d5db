apiVersion: v1
kind: Service
metadata:
  name: clickodds
  labels: {app.kubernetes.io/name: clickodds}
spec:
  selector: {app.kubernetes.io/name: clickodds}
  ports:
    - {name: http, port: 8000, targetPort: http}
