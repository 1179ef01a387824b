# KEDA reads the backlog straight from the gateway, so no Prometheus is needed.
apiVersion: keda.sh/v1alpha1
kind: ScaledObject
metadata:
  name: worker
spec:
  scaleTargetRef: {name: worker}
  minReplicaCount: 0
  maxReplicaCount: 8
  # A worker takes minutes to start, so none is given up in a hurry.
  cooldownPeriod: 600
  advanced:
    horizontalPodAutoscalerConfig:
      behavior:
        scaleDown: {stabilizationWindowSeconds: 600}
  triggers:
    - type: metrics-api
      metadata:
        url: http://gateway.promptmill.svc:8000/metrics
        format: prometheus
        valueLocation: promptmill_pool_backlog_requests
        targetValue: "10000"  # unfinished requests for each pod
        authMode: bearer
      authenticationRef: {name: gateway}
---
apiVersion: keda.sh/v1alpha1
kind: TriggerAuthentication
metadata:
  name: gateway
spec:
  secretTargetRef:
    - {parameter: token, name: admin-token, key: token}
