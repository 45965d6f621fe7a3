{{- /* A RayCluster has no scale subresource, so only a whole-number minAvailable works for its pods. */ -}}
{{- $floors := dict -}}
{{- with .Values.disruptionBudget }}{{ if .enabled -}}
  {{- $ray := eq $.Values.mode "RayService" -}}
  {{- if .protectHead }}{{ $_ := set $floors (ternary "head" "single" $ray) 1 }}{{ end -}}
  {{- $workers := sub (include "rewardserve.sizing" $ | fromYaml).minPods .maxUnavailableWorkers -}}
  {{- if and $ray (gt $workers 0) }}{{ $_ := set $floors "worker" $workers }}{{ end -}}
{{- end }}{{ end -}}
{{- range $role, $floor := $floors }}
---
apiVersion: policy/v1
kind: PodDisruptionBudget
metadata:
  name: {{ include "rewardserve.name" $ }}-{{ $role }}
  namespace: {{ $.Release.Namespace }}
  labels: {{- include "rewardserve.labels" $ | nindent 4 }}
spec:
  minAvailable: {{ $floor }}
  unhealthyPodEvictionPolicy: AlwaysAllow
  selector:
    matchLabels:
      {{- include "rewardserve.selector" $ | nindent 6 }}
      rewardserve/role: {{ $role }}
{{- end }}
