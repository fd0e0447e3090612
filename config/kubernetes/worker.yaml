# The pod that usher starts for each worker of the group `vllm` in config.yaml. When you apply a
# change, usher replaces the running workers a few at a time.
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
        # With a fixed release, all workers run the same one.
        image: vllm/vllm-openai:v0.36.0
        # The engine listens on loopback, so that only the sidecar in the same pod can reach it.
        args: [Qwen/Qwen3-8B, --host, 127.0.0.1, --port, "8000"]
        env:
          - name: HF_TOKEN
            valueFrom:
              secretKeyRef: {name: usher, key: hf-token, optional: true}
        resources:
          requests: {cpu: "4", memory: 24Gi}
          limits: {nvidia.com/gpu: 1}
        lifecycle:
          # An eviction signals both containers at once. This pause keeps the engine running while
          # the sidecar lets open requests finish.
          preStop:
            sleep: {seconds: 60}
        volumeMounts:
          - {name: shared-memory, mountPath: /dev/shm}
          - {name: models, mountPath: /root/.cache/huggingface}
      # The sidecar. The gateway adds its arguments, and the token that it joins with.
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
      # Each new pod downloads the model again. Use a ReadWriteMany claim here to download it once.
      - name: models
        emptyDir: {}
