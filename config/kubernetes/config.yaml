# The gateways' config. After you apply a change, restart them:
#
#   kubectl -n usher rollout restart deployment usher
apiVersion: v1
kind: ConfigMap
metadata:
  name: usher
  namespace: usher
data:
  usher.toml: |
    listen = "0.0.0.0:8080"
    admin_listen = "0.0.0.0:8081"
    # How long open requests may take to finish after SIGTERM. terminationGracePeriodSeconds in
    # gateway.yaml has to be longer than this.
    drain_timeout = "2m"

    [[keys]]
    name = "app"
    secret = "${APP_KEY}"

    [[endpoints]]
    name = "qwen"
    # A request may wait this long, which is enough for a worker to start when none is running.
    max_queue_time = "5m"

    [endpoints.scaling]
    min_workers = 0
    idle_after = "15m"
    # Keep the workers running when gateway pods are stopped or replaced.
    stop_on_exit = false

    [[endpoints.groups]]
    name = "vllm"
    provider = "kubernetes"
    template = "vllm"
    gateway_url = "http://usher.usher.svc:8080"
    price = 2.00
    slots = 64
    max_workers = 4

    # To route to engines that something else runs, find their pods by label:
    # [[endpoints.discover]]
    # selector = "app=my-vllm"
    # port = 8000
