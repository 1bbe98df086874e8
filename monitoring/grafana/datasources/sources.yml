apiVersion: 1
datasources:
  - name: gemmtune database
    uid: gemmtune-postgres
    type: grafana-postgresql-datasource
    url: postgres:5432
    user: gemmtune
    jsonData:
      database: gemmtune
      sslmode: disable
    secureJsonData:
      password: $POSTGRES_PASSWORD

  - name: Prometheus
    type: prometheus
    access: proxy
    url: http://prometheus:9090
