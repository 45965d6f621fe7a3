# The demo model on two CPU pods. It needs no GPU, Secret or volume.
models:
  - {name: demo, path: demo}
replicas: 2
perReplica: {gpus: 0, cpus: 1, memoryGi: 3}
drainSeconds: 60
