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
  # Time for the workers to find a new replica before the next old one goes.
  minReadySeconds: 10
  selector:
    matchLabels: *labels
  template:
    metadata:
      labels: *labels
    spec:
      serviceAccountName: usher
      enableServiceLinks: false
      # The preStop pause, drain_timeout, and some to spare.
      terminationGracePeriodSeconds: 150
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
            - name: POD_IP
              valueFrom:
                fieldRef: {fieldPath: status.podIP}
            # Workers join through the Service, and are then told this address of each replica.
            - name: USHER_ADVERTISE
              value: http://$(POD_IP):8080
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
            # The Service goes on sending new connections here for a moment.
            preStop:
              sleep: {seconds: 5}
          resources:
            requests: {cpu: 500m, memory: 256Mi}
            # Waiting requests may hold 1 GiB for each endpoint.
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
# The admin port is left out: scrape the pods, and reach the dashboard with kubectl port-forward.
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
