# kubectl apply -k deploy/kubernetes; see docs/containers.md.
apiVersion: kustomize.config.k8s.io/v1beta1
kind: Kustomization
resources:
  - master.yaml
  - workers.yaml
images:
  - name: llm-users
    newName: registry.example.com/llm-users # where you pushed the image
    newTag: 0.9.0
configMapGenerator:
  - name: llm-users
    files:
      - load-test.yaml
