# The reward for examples/grpo.py --mixed: each row's task chooses the model that grades it.
# So small a judge keeps the example quick, but it is no use for real training.
default: reward
models:
  - {name: maths, kind: rule, rule: math, workers: 1}
  - {name: choice, kind: rule, rule: choice, workers: 1}
  - {name: constraints, kind: rule, rule: constraints, partial_credit: true, workers: 1}
  - {name: rubric, kind: rubric, path: HuggingFaceTB/SmolLM2-135M-Instruct}
  - name: reward
    kind: hybrid
    components:
      - {model: maths, when: maths}
      - {model: choice, when: choice}
      - {model: constraints, when: constraints}
      - {model: rubric, when: explain}
