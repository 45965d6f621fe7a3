{{- define "rewardserve.monitoringMetadata" -}}
namespace: {{ .Release.Namespace }}
labels:
  {{- mergeOverwrite (include "rewardserve.labels" . | fromYaml) .Values.monitoring.labels | toYaml | nindent 2 }}
{{- end }}

{{- if .Values.monitoring.serviceMonitor }}
---
apiVersion: monitoring.coreos.com/v1
kind: ServiceMonitor
metadata:
  name: {{ include "rewardserve.name" . }}
  {{- include "rewardserve.monitoringMetadata" . | nindent 2 }}
spec:
  selector:
    matchLabels: {{- include "rewardserve.selector" . | nindent 6 }}
  endpoints:
    - port: serve
      path: /metrics
      interval: {{ .Values.monitoring.interval }}
      {{- with .Values.apiKey }}{{ if .secretName }}
      authorization:
        credentials: {name: {{ quote .secretName }}, key: {{ quote .key }}}
      {{- end }}{{ end }}
      {{- /* Every pod reports the whole service. These make the pods' targets equal, so Prometheus keeps one. */}}
      relabelings:
        - {action: replace, targetLabel: __address__, replacement: {{ include "rewardserve.address" . | quote }}}
        - {action: labeldrop, regex: pod|container|node}
{{- end }}

{{- if .Values.monitoring.alerts }}
---
apiVersion: monitoring.coreos.com/v1
kind: PrometheusRule
metadata:
  name: {{ include "rewardserve.name" . }}
  {{- include "rewardserve.monitoringMetadata" . | nindent 2 }}
spec: {{- .Files.Get "files/alerts.yaml" | nindent 2 }}
{{- end }}

{{- if .Values.monitoring.dashboard }}
---
apiVersion: v1
kind: ConfigMap
metadata:
  name: {{ include "rewardserve.name" . }}-dashboard
  {{- include "rewardserve.monitoringMetadata" . | nindent 2 }}
    grafana_dashboard: "1"
data:
  rewardserve.json: {{ .Files.Get "files/dashboard.json" | toJson }}
{{- end }}
