#!/bin/sh
# Prints alerts.yaml as a resource for the Prometheus operator.
set -eu
cat <<END
apiVersion: monitoring.coreos.com/v1
kind: PrometheusRule
metadata:
  name: render-serve
spec:
END
sed 's/^./  &/' "$(dirname "$0")/alerts.yaml"
