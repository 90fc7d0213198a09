#!/bin/sh
# Runs in Temporal's admin-tools image, with the server's variables. Either step may be repeated.
# Usage: temporal-setup.sh schema     before the server starts: makes its databases, or brings them up to its release
#        temporal-setup.sh namespace  once it serves
set -eu

# Usage: prepare_database NAME SCHEMA
prepare_database() {
  temporal-sql-tool --database "$1" create-database || echo "Cannot make the database $1, so it must exist already" >&2
  temporal-sql-tool --database "$1" setup-schema --version 0.0
  temporal-sql-tool --database "$1" update-schema --schema-dir "/etc/temporal/schema/postgresql/v12/$2/versioned"
}

case ${1-} in
schema)
  export SQL_PLUGIN="$DB" SQL_HOST="$POSTGRES_SEEDS" SQL_PORT="$DB_PORT"
  export SQL_USER="$POSTGRES_USER" SQL_PASSWORD="$POSTGRES_PWD" SQL_TLS="${SQL_TLS:-${SQL_TLS_ENABLED:-false}}"
  prepare_database "${DBNAME:-temporal}" temporal
  prepare_database "${VISIBILITY_DBNAME:-temporal_visibility}" visibility
  ;;
namespace)
  for _ in $(seq 300); do
    temporal operator namespace describe --namespace default > /dev/null && exit
    temporal operator namespace create --namespace default --retention "$DEFAULT_NAMESPACE_RETENTION" && exit
    sleep 1
  done
  echo "Cannot make the namespace at $TEMPORAL_ADDRESS" >&2
  exit 1
  ;;
*)
  echo "Usage: $0 schema|namespace" >&2
  exit 2
  ;;
esac
