apiVersion: v1
kind: Service
metadata:
  {{- include "podgc.metadata" . | nindent 2 }}
spec:
  # Only for discovery: each replica is scraped at its own address.
  clusterIP: None
  selector:
    {{- include "podgc.selectorLabels" . | nindent 4 }}
  ports:
    - name: metrics
      port: 8080
      targetPort: metrics
