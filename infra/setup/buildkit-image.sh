#!/bin/sh
# Run as root in an empty folder. Leaves there the files of the guest in which BuildKit runs, as root.tar.
set -eu
umask 022
mmdebstrap --quiet --variant=apt \
  --include=docker.io,docker-cli,docker-buildx,ca-certificates,git,jq,kmod,xz-utils,netbase \
  --dpkgopt='path-exclude=/usr/share/man/*' --dpkgopt='path-exclude=/usr/share/locale/*' \
  --dpkgopt='path-exclude=/usr/share/doc/*' \
  trixie root.tar
