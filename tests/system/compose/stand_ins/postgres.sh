#!/bin/bash
# Stands in for the entry script of PostgreSQL's official image.
set -eu
if [ ! -e "$PGDATA/PG_VERSION" ]; then
    read -ra options <<<"$POSTGRES_INITDB_ARGS"
    initdb --username=postgres --pwfile=<(echo "$POSTGRES_PASSWORD") "${options[@]}"
    echo "host all all all scram-sha-256" >>"$PGDATA/pg_hba.conf"
    echo "listen_addresses = '*'" >>"$PGDATA/postgresql.conf"
fi
exec "$@"
