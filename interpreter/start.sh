#!/bin/sh
# The template's start command. Runs the server, and again whenever it ends.
cd "$(dirname "$0")" || exit
log=/var/log/coppice-interpreter.log
has_served=
while :; do
  python3 -u -m server --port "$COPPICE_INTERPRETER_PORT" --home /home/user < /dev/null > $log 2>&1
  # aiohttp prints this. Without it the first time, the build fails now, and its log says why.
  if [ -z "$has_served" ] && ! grep -q 'Running on' $log; then
    cat $log >&2
    exit 1
  fi
  has_served=yes
  # Only one earlier log is kept, so that a server that keeps failing does not fill the disk.
  mv $log $log.1
  sleep 1
done
