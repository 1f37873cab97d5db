# Needs a Secret named clickodds, with CLICKODDS_REDIS and CLICKODDS_ADMIN_TOKEN.
# See docs/guides/deployment.md.
apiVersion: kustomize.config.k8s.io/v1beta1
kind: Kustomization
resources: [deployment.yaml, learner.yaml, service.yaml, autoscaler.yaml, disruption-budget.yaml]
images:
  - name: clickodds
    newName: registry.example/clickodds
    newTag: 0.1.0
