apiVersion: v2
name: rewardserve
description: An inference server for reward models, as a KubeRay RayService or a plain Deployment
type: application
version: 0.1.0-dev0
appVersion: 0.1.0.dev0
kubeVersion: ">=1.27.0-0"
keywords: [reward-model, reinforcement-learning, ray]
