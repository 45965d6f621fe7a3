# The reward for examples/grpo.py: a short, finished answer that the demo model likes.
default: reward
models:
  - {name: helpful, path: demo, transforms: [sigmoid]}
  - {name: short, kind: rule, rule: length, unit: words, at_least: 4, at_most: 15, workers: 1}
  - name: reward
    kind: hybrid
    components: [helpful, short]
    unfinished_penalty: 0.5
