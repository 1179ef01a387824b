# It has no `replicas`, so that applying this again does not undo the autoscaler's choice.
apiVersion: apps/v1
kind: Deployment
metadata:
  name: worker
spec:
  selector:
    matchLabels: {app: promptmill-worker}
  # A new pod needs the GPU that an old one holds.
  strategy:
    rollingUpdate: {maxSurge: 0, maxUnavailable: 25%}
  progressDeadlineSeconds: 1800
  template:
    metadata:
      labels: {app: promptmill-worker}
    spec:
      automountServiceAccountToken: false
      enableServiceLinks: false
      securityContext: {runAsNonRoot: true, runAsUser: 1000, runAsGroup: 1000, fsGroup: 1000}
      terminationGracePeriodSeconds: 120
      tolerations:
        - {key: nvidia.com/gpu, operator: Exists, effect: NoSchedule}
      containers:
        - name: worker
          image: promptmill-gpu
          args:
            - worker
            - --broker=tcp://broker:5557
            - --key=/keys/worker.key
            - --model=Qwen/Qwen3-8B
            - --tp=1  # as many as nvidia.com/gpu below
            - --drain-timeout=100
            - --ready-file=/tmp/ready
          env:
            # The image has no such user, and torch asks for its name and its home.
            - {name: USER, value: promptmill}
            - {name: HOME, value: /cache}
            - name: HF_TOKEN
              valueFrom:
                secretKeyRef: {name: hugging-face, key: token, optional: true}
          # There is no liveness probe, since the command itself restarts an engine that dies or stalls.
          readinessProbe:
            exec:
              command: [test, -e, /tmp/ready]
          resources:
            requests: {cpu: "4", memory: 24Gi}
            limits: {nvidia.com/gpu: 1}
          volumeMounts:
            - {name: keys, mountPath: /keys, readOnly: true}
            - {name: cache, mountPath: /cache}
            - {name: shared-memory, mountPath: /dev/shm}
      volumes:
        - name: keys
          secret:
            secretName: keys
            defaultMode: 0440
            items: [{key: worker.key, path: worker.key}]
        - name: cache  # a ReadWriteMany claim here saves each new pod the download
          emptyDir: {}
        - name: shared-memory
          emptyDir: {medium: Memory, sizeLimit: 8Gi}
