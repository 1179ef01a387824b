apiVersion: v1
kind: Service
metadata:
  name: gateway
spec:
  selector: {app: promptmill-gateway}
  ports:
    - {name: http, port: 8000, targetPort: http}
---
apiVersion: apps/v1
kind: Deployment
metadata:
  name: gateway
spec:
  replicas: 1
  selector:
    matchLabels: {app: promptmill-gateway}
  template:
    metadata:
      labels: {app: promptmill-gateway}
    spec:
      automountServiceAccountToken: false
      enableServiceLinks: false
      securityContext: {runAsNonRoot: true, runAsUser: 1000, runAsGroup: 1000, fsGroup: 1000}
      terminationGracePeriodSeconds: 30
      containers:
        - name: gateway
          image: promptmill-broker
          args: [gateway, "--broker=tcp://broker:5557", "--http=0.0.0.0:8000", --key=/keys/admin.key]
          ports:
            - {name: http, containerPort: 8000}
          startupProbe:
            tcpSocket: {port: http}
            periodSeconds: 2
            failureThreshold: 60
          # /health fails while the broker is away, which a restart of the gateway would not mend.
          readinessProbe:
            httpGet: {path: /health, port: http}
            timeoutSeconds: 5
          livenessProbe:
            tcpSocket: {port: http}
          resources:
            requests: {cpu: "1", memory: 1Gi}
          volumeMounts:
            - {name: keys, mountPath: /keys, readOnly: true}
      volumes:
        - name: keys
          secret:
            secretName: keys
            defaultMode: 0440
            items: [{key: admin.key, path: admin.key}]
