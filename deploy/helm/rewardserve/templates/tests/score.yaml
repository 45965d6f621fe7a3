apiVersion: v1
kind: Pod
metadata:
  name: {{ include "rewardserve.name" . }}-test
  namespace: {{ .Release.Namespace }}
  labels:
    {{- include "rewardserve.labels" . | nindent 4 }}
    rewardserve/test: {{ include "rewardserve.name" . }}
  annotations:
    helm.sh/hook: test
    helm.sh/hook-delete-policy: before-hook-creation
spec:
  {{- include "rewardserve.podBasics" . | nindent 2 }}
  restartPolicy: Never
  automountServiceAccountToken: false
  {{- with .Values.head.nodeSelector }}
  nodeSelector: {{- toYaml . | nindent 4 }}
  {{- end }}
  {{- with .Values.head.tolerations }}
  tolerations: {{- toYaml . | nindent 4 }}
  {{- end }}
  containers:
    - name: score
      {{- include "rewardserve.containerBasics" . | nindent 6 }}
      command: [python, -c, {{ .Files.Get "files/score_a_pair.py" | toJson }}]
      env:
        - {name: URL, value: "http://{{ include "rewardserve.address" . }}"}
        - {name: MODEL, value: {{ quote .Values.test.model }}}
        - {name: PAIR, value: {{ toJson .Values.test.pair | toJson }}}
        - {name: WAIT_SECONDS, value: {{ int .Values.startupSeconds | quote }}}
        {{- include "rewardserve.secretEnv" (list "REWARDSERVE_API_KEY" .Values.apiKey) | nindent 8 }}
      resources:
        requests: {cpu: 100m, memory: 128Mi}
        limits: {memory: 128Mi}
