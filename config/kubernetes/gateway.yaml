# Three gateways that share one PostgreSQL database, with their Service and disruption budget.
apiVersion: apps/v1
kind: Deployment
metadata:
  name: usher
  namespace: usher
  labels: &labels
    app.kubernetes.io/name: usher
    app.kubernetes.io/component: gateway
spec:
  replicas: 3
  # In a rollout, this gives the workers time to find a new gateway before the next old one stops.
  minReadySeconds: 10
  selector:
    matchLabels: *labels
  template:
    metadata:
      labels: *labels
    spec:
      serviceAccountName: usher
      enableServiceLinks: false
      # This covers the preStop pause (5 s), drain_timeout in config.yaml (2m) and the last save (40 s).
      terminationGracePeriodSeconds: 180
      securityContext:
        runAsNonRoot: true
        runAsUser: 65532
        runAsGroup: 65532
        seccompProfile: {type: RuntimeDefault}
      topologySpreadConstraints:
        - maxSkew: 1
          topologyKey: kubernetes.io/hostname
          whenUnsatisfiable: ScheduleAnyway
          labelSelector:
            matchLabels: *labels
      containers:
        - name: usher
          image: usher
          args: [serve, --config, /etc/usher/usher.toml]
          env:
            # If this is an IPv6 address, the gateway listens on [::] in place of 0.0.0.0.
            - name: USHER_POD_IP
              valueFrom:
                fieldRef: {fieldPath: status.podIP}
            # Workers join through the Service. They are then told each gateway's own address, and
            # report their load to all of them.
            - name: USHER_ADVERTISE
              value: http://$(USHER_POD_IP):8080
            - name: USHER_STATE
              valueFrom:
                secretKeyRef: {name: usher, key: state}
            - name: USHER_ADMIN_TOKEN
              valueFrom:
                secretKeyRef: {name: usher, key: admin-token}
            - name: APP_KEY
              valueFrom:
                secretKeyRef: {name: usher, key: app-key}
          ports:
            - {name: http, containerPort: 8080}
            - {name: admin, containerPort: 8081}
          startupProbe:
            httpGet: {path: /healthz, port: http}
            periodSeconds: 2
            failureThreshold: 60
          livenessProbe:
            httpGet: {path: /healthz, port: http}
            timeoutSeconds: 5
          readinessProbe:
            httpGet: {path: /readyz, port: http}
            periodSeconds: 2
            timeoutSeconds: 2
          lifecycle:
            # The Service sends new connections to a terminating pod for a moment, so delay SIGTERM.
            preStop:
              sleep: {seconds: 5}
          resources:
            requests: {cpu: 500m, memory: 256Mi}
            # The bodies of requests may take 512 MiB (limits.body_memory), and each connection more.
            limits: {memory: 2Gi}
          securityContext:
            allowPrivilegeEscalation: false
            readOnlyRootFilesystem: true
            capabilities: {drop: [ALL]}
          volumeMounts:
            - {name: config, mountPath: /etc/usher, readOnly: true}
      volumes:
        - name: config
          configMap: {name: usher}
---
# This Service does not expose the admin port. Have Prometheus scrape the pods, and open the dashboard
# with `kubectl port-forward`.
apiVersion: v1
kind: Service
metadata:
  name: usher
  namespace: usher
spec:
  selector:
    app.kubernetes.io/name: usher
    app.kubernetes.io/component: gateway
  ports:
    - {name: http, port: 8080, targetPort: http}
---
apiVersion: policy/v1
kind: PodDisruptionBudget
metadata:
  name: usher
  namespace: usher
spec:
  maxUnavailable: 1
  unhealthyPodEvictionPolicy: AlwaysAllow
  selector:
    matchLabels:
      app.kubernetes.io/name: usher
      app.kubernetes.io/component: gateway
