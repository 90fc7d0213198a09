# A Dockerfile's COPY, as BuildKit does it. Reads a tar archive of the sources. It fails at a link, or at a file that
# meets a folder, and leaves those to BuildKit.
# It runs after copy-functions.sh.
# Usage: docker-copy.sh DESTINATION UID:GID MODE SOURCE...
set -eu
stage=/.coppice-copy
destination=$1 owner=$2 mode=$3
shift 3

place() {
  if ! exists "$2"; then
    mv "$1" "$2"
  elif is_folder "$1" && is_folder "$2"; then
    chown "${owner:-0:0}" "$2"
    chmod "$(stat -c %a "$1")" "$2"
    merge "$1" "$2"
  else
    if is_folder "$1" || [ -L "$2" ] || [ ! -f "$2" ]; then exit 1; fi
    mv -f "$1" "$2"
  fi
}

mkdir $stage
chmod g-s $stage
tar -x -o -f - -C $stage
cat > /dev/null
[ -z "$owner" ] || chown -hR "$owner" $stage
[ -z "$mode" ] || find $stage -mindepth 1 ! -type l -exec chmod "$mode" {} +

for source; do
  if is_folder "$stage/$source"; then
    make_folder "$destination"
    merge "$stage/$source" "$destination"
  elif [ -d "$destination" ] || [ "${destination%/}" != "$destination" ]; then
    make_folder "$destination"
    place "$stage/$source" "$destination/${source##*/}"
  else
    make_folder "$(dirname "$destination")"
    place "$stage/$source" "$destination"
  fi
done
rm -rf $stage
