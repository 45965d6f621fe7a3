# `models`, `default` and `server` are those of a settings file: see docs/reference/settings.md.
# Give each hub model a commit as its `revision`. A `placement` must state its `gpus` here.
models:
  - {name: demo, path: demo}
default: ""
server: {}

# RayService needs the KubeRay operator, 1.6 or later. Deployment needs nothing, and runs every replica in one pod.
mode: RayService

# Copies of the models that have no `placement`. With autoscaling, the fewest.
replicas: 1
# Off until maxReplicas is set. Also: targetQueuedTokens, upscaleDelaySeconds, downscaleDelaySeconds.
autoscaling: {}
perReplica:
  # 0 for the CPU, a fraction of one GPU, or whole GPUs. A model with a `placement` has its own number.
  # On the command line a fraction needs --set-json, as --set reads it as text.
  gpus: 0
  # These two are also what each replica of a placed model gets. The cores are also its threads.
  cpus: 2
  memoryGi: 4
  # Processes that parse and tokenize for the replica's engine. They share its cores, and each adds 1Gi to a pod.
  # With 0, one process does everything. `auto` chooses from the GPUs, cores and replicas, as `rewardserve serve` does.
  frontEnds: auto

image:
  # No image is published. Build deploy/Dockerfile and push it to your own registry.
  repository: rewardserve
  # By default, the chart's appVersion with -cuda or -cpu after it.
  tag: ""
  pullPolicy: IfNotPresent
  pullSecrets: []
  # The version of Ray in the image.
  rayVersion: 2.61.0

# Secrets that already exist. The chart takes no secret as a value.
apiKey: {secretName: "", key: api-key}
# With this, the server has the routes that reload, sleep and wake.
adminKey: {secretName: "", key: admin-key}
hubToken: {secretName: "", key: token}
# Ray's own token, under the key auth_token. By default the operator makes one for each cluster.
rayToken: {secretName: ""}
# An Ingress, a NodePort or a LoadBalancer needs an API key, unless this is true.
allowAnonymous: false

# Each is a Kubernetes volume source, such as {persistentVolumeClaim: {claimName: models}}.
volumes:
  # Hub downloads and the CPU's compiled kernels, at /cache. By default each pod has its own, and downloads again.
  cache: {}
  # Your own checkpoints, read-only at /checkpoints.
  checkpoints: {}
  # Python for `function` rules, read-only at /rules, which is on PYTHONPATH.
  rules: {}
  # The run monitor's state, at /state on the head. Without it, runs are forgotten with the cluster.
  state: {}

# NewCluster starts the new pods beside the old and then switches: no downtime, twice the GPUs meanwhile.
# Recreate ends the old pods first: no spare GPUs, and no service until the models have loaded.
upgradeStrategy: NewCluster
# Helm cannot see into a volume or a Secret. Change this text after changing one, to get new pods.
restartToken: ""
# How long accepted requests get to finish. 10,000 pairs of 1,000 tokens take 250 s on an 8B model and one H200.
drainSeconds: 300
# In Deployment mode, how long downloading and loading may take. A RayService waits without limit.
startupSeconds: 1800

# The pods that hold the models.
worker:
  # Goes over the resources that follow from perReplica. Memory that is set here must cover the front ends too.
  resources: {}
  gpuResource: nvidia.com/gpu
  runtimeClassName: ""
  nodeSelector: {}
  tolerations: []
  affinity: {}
  topologySpreadConstraints: []
# Ray's head. It holds no model, and Deployment mode has none.
head:
  resources:
    requests: {cpu: 1, memory: 6Gi}
    limits: {memory: 6Gi}
  nodeSelector: {}
  tolerations: []
  affinity: {}
# Both kinds of pod.
pod:
  labels: {}
  annotations: {}
  env: []
  serviceAccountName: ""
  priorityClassName: ""
  securityContext:
    runAsNonRoot: true
    runAsUser: 1000
    runAsGroup: 1000
    fsGroup: 1000
    fsGroupChangePolicy: OnRootMismatch
    seccompProfile: {type: RuntimeDefault}
  containerSecurityContext:
    allowPrivilegeEscalation: false
    readOnlyRootFilesystem: true
    capabilities: {drop: [ALL]}

service:
  type: ClusterIP
  port: 8000
  annotations: {}

ingress:
  enabled: false
  host: ""
  className: ""
  tlsSecretName: ""
  # The Ingress should take bodies as large as the server does, and no larger.
  # For ingress-nginx the chart sets proxy-body-size from server.max_body_mb. For another, set its own here.
  annotations: {}

networkPolicy:
  enabled: true
  # NetworkPolicy peers that may reach the scoring port, Prometheus among them. By default, any.
  clients: []
  # Where KubeRay runs. By default, a pod with the operator's label may reach Ray's dashboard from any namespace.
  operatorNamespace: ""

disruptionBudget:
  enabled: true
  maxUnavailableWorkers: 1
  # Evicting the head, or Deployment mode's one pod, stops the service. This makes a node drain wait instead.
  protectHead: true

monitoring:
  # The first two need the Prometheus operator. The dashboard is a ConfigMap for Grafana's sidecar.
  serviceMonitor: false
  alerts: false
  dashboard: false
  interval: 15s
  # What your Prometheus selects on, such as {release: kube-prometheus-stack}.
  labels: {}

# What `helm test` scores. By default it asks the default model, or else the first that can score.
test:
  model: ""
  pair: {prompt: "What is 2 + 2?", response: "4", reference: "4"}

fullnameOverride: ""
