{{- with .Values.ingress }}{{ if .enabled }}
{{- $seconds := max 60 $.Values.drainSeconds | toString }}
{{- $nginx := dict
  "nginx.ingress.kubernetes.io/proxy-body-size" (printf "%sm" (include "rewardserve.maxBodyMb" $))
  "nginx.ingress.kubernetes.io/proxy-read-timeout" $seconds
  "nginx.ingress.kubernetes.io/proxy-send-timeout" $seconds }}
apiVersion: networking.k8s.io/v1
kind: Ingress
metadata:
  name: {{ include "rewardserve.name" $ }}
  namespace: {{ $.Release.Namespace }}
  labels: {{- include "rewardserve.labels" $ | nindent 4 }}
  annotations: {{- mergeOverwrite $nginx .annotations | toYaml | nindent 4 }}
spec:
  {{- with .className }}
  ingressClassName: {{ quote . }}
  {{- end }}
  {{- if .tlsSecretName }}
  tls:
    - {hosts: [{{ quote .host }}], secretName: {{ quote .tlsSecretName }}}
  {{- end }}
  rules:
    - host: {{ required "ingress.host is needed" .host | quote }}
      http:
        paths:
          - path: /
            pathType: Prefix
            backend:
              service: {name: {{ include "rewardserve.name" $ }}, port: {name: serve}}
{{- end }}{{ end }}
