apiVersion: v1
kind: ConfigMap
metadata:
  name: {{ include "rewardserve.configName" . }}
  namespace: {{ .Release.Namespace }}
  labels: {{- include "rewardserve.labels" . | nindent 4 }}
data:
  {{- if eq .Values.mode "Deployment" }}
  settings.yaml: |
    {{- include "rewardserve.settings" . | nindent 4 }}
  {{- else }}
  {{- /* Unless its home holds this file, Ray asks the clouds' metadata services where it is running. */}}
  ray_bootstrap_config.yaml: "{}"
  {{- end }}
