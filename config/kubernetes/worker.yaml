# What the group `vllm` starts. Apply a change, and usher replaces the running workers a few at a time.
apiVersion: v1
kind: PodTemplate
metadata:
  name: vllm
  namespace: usher
template:
  metadata:
    labels:
      app.kubernetes.io/name: usher
      app.kubernetes.io/component: worker
  spec:
    terminationGracePeriodSeconds: 90
    tolerations:
      - {key: nvidia.com/gpu, operator: Exists, effect: NoSchedule}
    containers:
      - name: engine
        # Pin a release, so that all workers run the same one.
        image: vllm/vllm-openai:latest
        # On loopback, nothing but the sidecar can reach it.
        args: [--model, Qwen/Qwen3-8B, --host, 127.0.0.1, --port, "8000"]
        env:
          - name: HF_TOKEN
            valueFrom:
              secretKeyRef: {name: usher, key: hf-token, optional: true}
        resources:
          requests: {cpu: "4", memory: 24Gi}
          limits: {nvidia.com/gpu: 1}
        lifecycle:
          # An eviction signals both containers at once. This keeps the engine up while the sidecar drains.
          preStop:
            sleep: {seconds: 60}
        volumeMounts:
          - {name: shared-memory, mountPath: /dev/shm}
          - {name: models, mountPath: /root/.cache/huggingface}
      # usher adds its arguments and its join token.
      - name: usher
        image: usher
        resources:
          requests: {cpu: 250m, memory: 64Mi}
        securityContext:
          runAsNonRoot: true
          runAsUser: 65532
          allowPrivilegeEscalation: false
          readOnlyRootFilesystem: true
          capabilities: {drop: [ALL]}
          seccompProfile: {type: RuntimeDefault}
    volumes:
      - name: shared-memory
        emptyDir: {medium: Memory, sizeLimit: 8Gi}
      # With a ReadWriteMany claim here, the model is downloaded once and not at each start.
      - name: models
        emptyDir: {}
