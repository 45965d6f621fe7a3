{{- /* Mistakes that span several values, which the schema cannot see. This file renders nothing. */ -}}
{{- $values := .Values -}}
{{- $gpus := float64 $values.perReplica.gpus -}}
{{- $holdsWeights := include "rewardserve.holdsWeights" . -}}

{{- $names := list -}}
{{- range $model := $values.models -}}
  {{- $name := .name | default .path -}}
  {{- if has $name $names }}{{ fail (printf "two models are named %s; give each its own name" $name) }}{{ end -}}
  {{- $names = append $names $name -}}
  {{- if and .path (not .placement) -}}
    {{- $needs := hasPrefix "cuda" (.device | default "") | or (gt (int .gpus) 1) | ternary (int (.gpus | default 1)) 0 -}}
    {{- if gt $needs (int (ceil $gpus)) -}}
      {{- fail (printf "model %s needs %d GPU(s), but perReplica.gpus is %v" $name $needs $gpus) -}}
    {{- end -}}
  {{- end -}}
  {{- if and (hasPrefix "/checkpoints" (.path | default "")) (not $values.volumes.checkpoints) -}}
    {{- fail (printf "model %s is under /checkpoints, but volumes.checkpoints is not set" $name) -}}
  {{- end -}}
  {{- range $values.pod.env -}}
    {{- if and .value (eq .name ($model.api_key_env | default "")) -}}
      {{- fail (printf "pod.env: %s is the API key of model %s, so take it from a Secret with valueFrom" .name $name) -}}
    {{- end -}}
  {{- end -}}
{{- end -}}

{{- $named := list $values.default $values.test.model $values.server.gold_model -}}
{{- range $values.models -}}
  {{- $named = concat $named (.members | default list) -}}
  {{- range .components }}{{ if kindIs "string" . }}{{ $named = append $named . }}{{ else }}{{ $named = append $named .model }}{{ end }}{{ end -}}
{{- end -}}
{{- range compact $named -}}
  {{- if not (has . $names) }}{{ fail (printf "no model is named %s; the models are: %s" . (join ", " $names)) }}{{ end -}}
{{- end -}}

{{- if and $gpus (not $holdsWeights) -}}
  {{- fail "perReplica.gpus would lie idle, as every model with weights has its own placement; set it to 0" -}}
{{- end -}}
{{- with $values.autoscaling -}}
  {{- if lt (int .maxReplicas) (int $values.replicas) }}{{ fail "autoscaling.maxReplicas is below replicas" }}{{ end -}}
{{- end -}}
{{- if and (eq $values.mode "Deployment") (gt $gpus 0.0) (lt $gpus 1.0) -}}
  {{- fail "in Deployment mode perReplica.gpus must be whole; to share a GPU, give the models a placement" -}}
{{- end -}}
{{- if eq $values.mode "RayService" -}}
  {{- $sizing := include "rewardserve.sizing" . | fromYaml -}}
  {{- $limit := include "rewardserve.mostFrontEndsPerPod" . | int -}}
  {{- if gt (int $sizing.frontEndsPerPod) $limit -}}
    {{- fail (printf "a pod would hold %v front ends, but Serve allows %d; lower perReplica.frontEnds" $sizing.frontEndsPerPod $limit) -}}
  {{- end -}}
  {{- /* With no engine, front ends divide the replica's CPUs. Spread over the pods, they would leave none whole for a placed model. */ -}}
  {{- $hasPlaced := false }}{{ range $values.models }}{{ if .placement }}{{ $hasPlaced = true }}{{ end }}{{ end -}}
  {{- if and $hasPlaced (not $holdsWeights) (not $sizing.gpusPerPod) (gt (int $sizing.frontEnds) 1) -}}
    {{- fail "perReplica.frontEnds can be at most 1 when every model with weights is placed on the CPU; add replicas instead" -}}
  {{- end -}}
{{- end -}}
{{- if and $values.adminKey.secretName (eq (toJson $values.adminKey) (toJson $values.apiKey)) -}}
  {{- fail "adminKey must differ from apiKey, or every caller would have it" -}}
{{- end -}}
{{- $reachable := or $values.ingress.enabled (ne $values.service.type "ClusterIP") -}}
{{- if and $reachable (not $values.apiKey.secretName) (not $values.allowAnonymous) -}}
  {{- fail "the service would be reachable from outside the cluster with no key; set apiKey.secretName, or allowAnonymous" -}}
{{- end -}}
