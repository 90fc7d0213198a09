# Run once in a new guest, as root, by BusyBox. Gives an image what E2B's clients count on, and keeps what it has.
set -eu
mkdir -p /.coppice/bin
/.coppice/busybox --install -s /.coppice/bin
chmod 755 /.coppice/ready/*

mkdir -p /bin /etc/profile.d /etc/sudoers.d /home /code /usr/local/bin
[ -d /root ] || mkdir -m 700 /root
[ -d /tmp ] || mkdir -m 1777 /tmp
[ -e /bin/sh ] || ln -sf /.coppice/busybox /bin/sh
if [ ! -e /bin/bash ]; then
  own=/.coppice/bash
  for path in /usr/bin/bash /usr/local/bin/bash; do [ ! -x $path ] || own=$path; done
  ln -sf $own /bin/bash
fi

# Usage: ensure FILE PATTERN LINE
ensure() {
  if grep -qsE "$2" "$1"; then return; fi
  [ ! -s "$1" ] || [ -z "$(tail -c 1 "$1")" ] || echo >> "$1"
  echo "$3" >> "$1"
}

ensure /etc/passwd '^root:' 'root:x:0:0:root:/root:/bin/bash'
ensure /etc/group '^root:' 'root:x:0:'
sh /.coppice/add-user.sh user
ensure /etc/sudoers.d/user '^user ' 'user ALL=(ALL:ALL) NOPASSWD: ALL'
chmod 440 /etc/sudoers.d/user
find /code /usr/local -type d ! -perm -777 -exec chmod a+rwx {} +

# A container's runtime supplies these, so in an image they are missing, stale or links to nowhere.
for file in /etc/hosts /etc/hostname /etc/resolv.conf; do [ ! -L $file ] || rm $file; done
ensure /etc/hosts '^127\.0\.0\.1.*localhost' '127.0.0.1 localhost'
ensure /etc/hosts '^::1.*localhost' '::1 localhost'
ensure /etc/hosts '[[:space:]]sandbox$' '127.0.0.1 sandbox'
echo sandbox > /etc/hostname
printf 'nameserver 10.192.0.1\noptions timeout:3 attempts:5\n' > /etc/resolv.conf

# The guest's /run is in memory, and hides the folders that the image's packages made there.
mkdir -p /.coppice/disk
mount --bind / /.coppice/disk
for entry in /.coppice/disk/run/*; do
  [ ! -e "$entry" ] || [ -e "/run/${entry##*/}" ] || cp -a "$entry" /run
done
umount /.coppice/disk

cp /.coppice/keep-path.sh /etc/profile.d/00-coppice-path.sh
