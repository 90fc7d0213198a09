#!/bin/sh
# The entry point of the stand-in for Docker Hub's postgres. Like that one, it sets up with no port open.
set -eu
if [ "$(id -u)" = 0 ]; then
  install -d -o postgres -m 700 "$PGDATA"
  install -d -o postgres /run/postgresql
  exec setpriv --reuid postgres --regid postgres --clear-groups "$0" "$@"
fi
if [ ! -s "$PGDATA/PG_VERSION" ]; then
  echo "$POSTGRES_PASSWORD" | initdb --username="${POSTGRES_USER:-postgres}" --pwfile=/dev/stdin --auth-local=trust --auth-host=md5 --no-sync
  echo "host all all all md5" >> "$PGDATA/pg_hba.conf"
  pg_ctl --wait --timeout=3600 --options="-c listen_addresses=''" start
  for script in /docker-entrypoint-initdb.d/*.sql; do [ ! -e "$script" ] || psql -v ON_ERROR_STOP=1 -f "$script"; done
  pg_ctl --wait --timeout=3600 stop
  echo "listen_addresses = '*'" >> "$PGDATA/postgresql.conf"
fi
exec "$@"
