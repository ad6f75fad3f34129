apiVersion: apps/v1
kind: Deployment
metadata:
  name: llm-users-worker
spec:
  replicas: 4
  selector:
    matchLabels: {app: llm-users-worker}
  template:
    metadata:
      labels: {app: llm-users-worker}
    spec:
      automountServiceAccountToken: false
      # Longer than load.drain, so that open requests end and are counted.
      terminationGracePeriodSeconds: 45
      securityContext:
        runAsNonRoot: true
        fsGroup: 10001
        seccompProfile: {type: RuntimeDefault}
      containers:
        - name: worker
          image: llm-users
          args: [worker, --master-host=llm-users-master, --master-port=5557]
          env:
            - name: LLM_API_KEY # the master never sends it
              valueFrom:
                secretKeyRef: {name: llm-users, key: api-key}
          # A worker uses one core. No CPU limit: throttling pauses it, and it would read tokens late.
          resources:
            requests: {cpu: "1", memory: 512Mi}
            limits: {memory: 1Gi}
          securityContext:
            allowPrivilegeEscalation: false
            readOnlyRootFilesystem: true
            capabilities: {drop: [ALL]}
          volumeMounts:
            - {name: tmp, mountPath: /tmp}
      volumes:
        - name: tmp
          emptyDir: {}
