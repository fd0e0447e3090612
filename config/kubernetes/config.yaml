# After a change: kubectl -n usher rollout restart deployment usher
apiVersion: v1
kind: ConfigMap
metadata:
  name: usher
  namespace: usher
data:
  usher.toml: |
    listen = "0.0.0.0:8080"
    admin_listen = "0.0.0.0:8081"
    # The Deployment's terminationGracePeriodSeconds has to be longer.
    drain_timeout = "2m"

    [[keys]]
    name = "app"
    secret = "${APP_KEY}"

    [[endpoints]]
    name = "qwen"
    # Long enough for a worker to start from zero.
    max_queue_time = "5m"

    [endpoints.scaling]
    min_workers = 0
    idle_after = "15m"
    # Gateway pods come and go, and must not take the workers with them.
    stop_on_exit = false

    [[endpoints.groups]]
    name = "vllm"
    provider = "kubernetes"
    template = "vllm"
    gateway_url = "http://usher.usher.svc:8080"
    price = 2.00
    slots = 64
    max_workers = 4

    # Engines that something else runs:
    # [[endpoints.discover]]
    # selector = "app=my-vllm"
    # port = 8000
