apiVersion: v1
kind: Service
metadata:
  name: broker
spec:
  selector: {app: promptmill-broker}
  ports:
    - {name: zeromq, port: 5557, targetPort: zeromq}
---
# A StatefulSet never runs two of the same pod, and the store has room for only one broker.
apiVersion: apps/v1
kind: StatefulSet
metadata:
  name: broker
spec:
  replicas: 1
  serviceName: broker
  selector:
    matchLabels: {app: promptmill-broker}
  template:
    metadata:
      labels: {app: promptmill-broker}
    spec:
      automountServiceAccountToken: false
      enableServiceLinks: false
      securityContext: {runAsNonRoot: true, runAsUser: 1000, runAsGroup: 1000, fsGroup: 1000}
      containers:
        - name: broker
          image: promptmill-broker
          args: [broker, "--bind=tcp://0.0.0.0:5557", --state=/state/jobs, --key=/keys/broker.key]
          ports:
            - {name: zeromq, containerPort: 5557}
          # It listens only once it has opened its store, which takes a while after a crash.
          startupProbe:
            tcpSocket: {port: zeromq}
            periodSeconds: 2
            failureThreshold: 300
          livenessProbe:
            tcpSocket: {port: zeromq}
          resources:
            requests: {cpu: "1", memory: 2Gi}
          volumeMounts:
            - {name: state, mountPath: /state}
            # With a subPath, it would not see that a key has been revoked.
            - {name: keys, mountPath: /keys, readOnly: true}
      volumes:
        - name: keys
          secret:
            secretName: keys
            defaultMode: 0440
            items: [{key: broker.key, path: broker.key}]
  volumeClaimTemplates:
    - metadata:
        name: state
      spec:
        accessModes: [ReadWriteOnce]
        resources:
          requests: {storage: 50Gi}
