{{/* These take the root and a role: head, worker, or single for Deployment mode's one pod. */}}

{{- define "rewardserve.podMetadata" -}}
{{- $root := first . -}}
labels:
  {{- with $root.Values.pod.labels }}{{ toYaml . | nindent 2 }}{{ end }}
  {{- include "rewardserve.selector" $root | nindent 2 }}
  rewardserve/role: {{ last . }}
annotations:
  {{- with $root.Values.pod.annotations }}{{ toYaml . | nindent 2 }}{{ end }}
  rewardserve/settings-hash: {{ include "rewardserve.hash" $root | quote }}
{{- end }}

{{/* All of a pod's spec but its containers. */}}
{{- define "rewardserve.podSpec" -}}
{{- $root := first . }}{{ $role := last . }}{{ $values := $root.Values -}}
{{ include "rewardserve.podBasics" $root }}
terminationGracePeriodSeconds: {{ add $values.drainSeconds 45 }}
{{- $place := eq $role "head" | ternary $values.head $values.worker }}
{{- range $key := list "runtimeClassName" "nodeSelector" "tolerations" "affinity" "topologySpreadConstraints" }}
{{- with get $place $key }}
{{ dict $key . | toYaml }}
{{- end }}
{{- end }}
{{- with pick $values.pod "serviceAccountName" "priorityClassName" }}
{{- range $key, $value := . }}{{ with $value }}
{{ $key }}: {{ quote . }}
{{- end }}{{ end }}
{{- end }}
volumes:
  - {name: tmp, emptyDir: {}}
  - {name: home, emptyDir: {}}
  - {name: shm, emptyDir: {medium: Memory, sizeLimit: 1Gi}}
  - {name: config, configMap: {name: {{ include "rewardserve.configName" $root }}}}
  {{- range $name, $source := include "rewardserve.volumes" . | fromYaml }}
  - name: {{ $name }}
    {{- toYaml $source | nindent 4 }}
  {{- end }}
{{- end }}

{{/* The head runs the monitor and opens no model. */}}
{{- define "rewardserve.volumes" -}}
{{- $given := (first .).Values.volumes -}}
{{- $volumes := dict "cache" (dict "emptyDir" dict) -}}
{{- range $name, $source := get (dict "head" (pick $given "state") "worker" (omit $given "state") "single" $given) (last .) -}}
{{- with $source }}{{ $_ := set $volumes $name . }}{{ end -}}
{{- end -}}
{{- toYaml $volumes -}}
{{- end }}

{{/* All of a container but its command, ports, probes and resources. It ends with `env`, for the caller to add to. */}}
{{- define "rewardserve.container" -}}
{{- $root := first . }}{{ $values := $root.Values -}}
{{ include "rewardserve.containerBasics" $root }}
volumeMounts:
  - {name: tmp, mountPath: /tmp}
  - {name: home, mountPath: /home/rewardserve}
  - {name: shm, mountPath: /dev/shm}
  {{- if eq (last .) "single" }}
  - {name: config, mountPath: /etc/rewardserve, readOnly: true}
  {{- else }}
  - {name: config, mountPath: /home/rewardserve/ray_bootstrap_config.yaml, subPath: ray_bootstrap_config.yaml, readOnly: true}
  {{- end }}
  {{- range $name, $_ := include "rewardserve.volumes" . | fromYaml }}
  - {name: {{ $name }}, mountPath: /{{ $name }}, readOnly: {{ has $name (list "checkpoints" "rules") }}}
  {{- end }}
env:
  - {name: HOME, value: /home/rewardserve}
  - {name: HF_HOME, value: /cache/huggingface}
  - {name: XDG_CACHE_HOME, value: /cache}
  {{- include "rewardserve.secretEnv" (list "REWARDSERVE_API_KEY" $values.apiKey) | nindent 2 }}
  {{- include "rewardserve.secretEnv" (list "REWARDSERVE_ADMIN_KEY" $values.adminKey) | nindent 2 }}
  {{- if ne (last .) "head" }}
  {{- include "rewardserve.secretEnv" (list "HF_TOKEN" $values.hubToken) | nindent 2 }}
  {{- if $values.volumes.rules }}
  - {name: PYTHONPATH, value: /rules}
  {{- end }}
  {{- end }}
  {{- with $values.pod.env }}{{ toYaml . | nindent 2 }}{{ end }}
{{- end }}

{{/* The rest take the root alone, or as they say. */}}

{{- define "rewardserve.podBasics" -}}
{{- /* A Service named rewardserve would set REWARDSERVE_PORT, which the server reads as its --port. */ -}}
enableServiceLinks: false
securityContext: {{- toYaml .Values.pod.securityContext | nindent 2 }}
{{- with .Values.image.pullSecrets }}
imagePullSecrets:
  {{- range . }}
  - name: {{ quote . }}
  {{- end }}
{{- end }}
{{- end }}

{{- define "rewardserve.containerBasics" -}}
image: {{ include "rewardserve.image" . | quote }}
imagePullPolicy: {{ .Values.image.pullPolicy }}
securityContext: {{- toYaml .Values.pod.containerSecurityContext | nindent 2 }}
{{- end }}

{{/* Takes a variable's name and a reference to a Secret. */}}
{{- define "rewardserve.secretEnv" -}}
{{- if (last .).secretName -}}
- name: {{ first . }}
  valueFrom: {secretKeyRef: {name: {{ quote (last .).secretName }}, key: {{ quote (last .).key }}}}
{{- end -}}
{{- end }}

{{/* In Deployment mode it holds the settings, and an old pod that restarts must not find the new ones. */}}
{{- define "rewardserve.configName" -}}
{{ include "rewardserve.name" . }}{{ if eq .Values.mode "Deployment" }}-{{ include "rewardserve.hash" . }}{{ end }}
{{- end }}

{{- define "rewardserve.service" -}}
metadata:
  name: {{ include "rewardserve.name" . }}
  namespace: {{ .Release.Namespace }}
  labels:
    {{- include "rewardserve.selector" . | nindent 4 }}
  {{- with .Values.service.annotations }}
  annotations: {{- toYaml . | nindent 4 }}
  {{- end }}
spec:
  type: {{ .Values.service.type }}
  ports:
    - {name: serve, port: {{ int .Values.service.port }}, targetPort: 8000}
{{- end }}
