#!/bin/sh
# Runs a command whose mmdebstrap then trusts Debian 12 and 13, which are newer than Ubuntu 22.04's Debian keyring.
# The files in debian-keys are those of Debian's package debian-archive-keyring 2023.3+deb12u2, unchanged.
# Usage: with-debian-keys.sh COMMAND...
set -eu
# apt checks signatures as a user of its own, who may not be able to read this folder.
keys=$(mktemp -d /tmp/coppice-keys-XXXXXX)
trap 'rm -rf "$keys"' EXIT
cp "$(dirname "$0")"/debian-keys/*.asc "$keys"
# Unless apt trusts all of the machine's Debian keyring too, mmdebstrap ties the sources to that keyring alone.
cat > "$keys/apt.conf" <<END
Dir::Etc::trusted "/usr/share/keyrings/debian-archive-keyring.gpg";
Dir::Etc::trustedparts "$keys";
END
chmod -R a+rX "$keys"
APT_CONFIG="$keys/apt.conf" "$@"
