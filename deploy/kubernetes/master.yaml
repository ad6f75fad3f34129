apiVersion: apps/v1
kind: Deployment
metadata:
  name: llm-users-master
spec:
  replicas: 1
  strategy: {type: Recreate}
  selector:
    matchLabels: {app: llm-users-master}
  template:
    metadata:
      labels: {app: llm-users-master}
    spec:
      automountServiceAccountToken: false
      # Longer than load.drain, so that open requests end and are counted.
      terminationGracePeriodSeconds: 45
      securityContext:
        runAsNonRoot: true
        fsGroup: 10001
        seccompProfile: {type: RuntimeDefault}
      containers:
        - name: master
          image: llm-users
          # The web UI stays on the pod's loopback, where `kubectl port-forward` reaches it.
          args:
            - run
            - /config/load-test.yaml
            - --web
            - --web-port=8089
            - --master
            - --master-bind-host=0.0.0.0
            - --master-bind-port=5557
          env:
            - name: LLM_API_KEY
              valueFrom:
                secretKeyRef: {name: llm-users, key: api-key}
            - name: HF_TOKEN # for a gated tokenizer
              valueFrom:
                secretKeyRef: {name: llm-users, key: hf-token, optional: true}
          ports:
            - {name: workers, containerPort: 5557}
          readinessProbe:
            tcpSocket: {port: workers}
          resources:
            requests: {cpu: "1", memory: 1Gi}
            limits: {memory: 2Gi}
          securityContext:
            allowPrivilegeEscalation: false
            readOnlyRootFilesystem: true
            capabilities: {drop: [ALL]}
          volumeMounts:
            - {name: config, mountPath: /config, readOnly: true}
            - {name: work, mountPath: /work}
            - {name: tmp, mountPath: /tmp}
      volumes:
        - name: config
          configMap: {name: llm-users}
        - name: work # results go with the pod; use a PersistentVolumeClaim to keep them
          emptyDir: {}
        - name: tmp
          emptyDir: {}
---
apiVersion: v1
kind: Service
metadata:
  name: llm-users-master
spec:
  selector: {app: llm-users-master}
  ports:
    - {name: workers, port: 5557}
---
# Locust's link between master and workers has no authentication.
apiVersion: networking.k8s.io/v1
kind: NetworkPolicy
metadata:
  name: llm-users-master
spec:
  podSelector:
    matchLabels: {app: llm-users-master}
  policyTypes: [Ingress]
  ingress:
    - from:
        - podSelector:
            matchLabels: {app: llm-users-worker}
      ports:
        - port: 5557
