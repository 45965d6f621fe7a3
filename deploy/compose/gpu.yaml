# Goes after compose.yaml, to serve on one GPU.
services:
  rewardserve:
    image: rewardserve:0.1.0.dev0-cuda
    build:
      args: {DEVICE: cuda}
    deploy:
      resources:
        reservations:
          devices:
            - {driver: nvidia, count: 1, capabilities: [gpu]}
