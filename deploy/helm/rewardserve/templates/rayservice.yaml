{{- if eq .Values.mode "RayService" }}
{{- $cluster := include "rewardserve.rayCluster" . | fromYaml }}
{{- with $cluster.Error }}{{ fail . }}{{ end }}
apiVersion: ray.io/v1
kind: RayService
metadata:
  {{- /*
  KubeRay's own strategy without spare GPUs, None, changes models in place and ignores a new image.
  So Recreate gives the resource a new name, and Helm deletes the old one.
  */}}
  name: {{ include "rewardserve.name" . }}
    {{- if eq .Values.upgradeStrategy "Recreate" }}-{{ toJson $cluster | sha256sum | trunc 8 }}{{ end }}
  namespace: {{ .Release.Namespace }}
  labels: {{- include "rewardserve.labels" . | nindent 4 }}
spec:
  upgradeStrategy: {type: NewCluster}
  rayClusterDeletionDelaySeconds: {{ int .Values.drainSeconds }}
  excludeHeadPodFromServeSvc: true
  serveService: {{- include "rewardserve.service" . | nindent 4 }}
  serveConfigV2: |
    {{- include "rewardserve.serveConfig" . | nindent 4 }}
  rayClusterConfig: {{- toYaml $cluster | nindent 4 }}
{{- end }}
