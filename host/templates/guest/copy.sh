# A COPY step. Reads a tar archive, and runs in the guest, so that whatever the archive holds stays in the image.
# It runs after copy-functions.sh.
# Usage: copy.sh SOURCE SOURCE_UP_TO_ITS_FIRST_GLOB DESTINATION UID:GID MODE
set -eu
stage=/.coppice/stage
destination=$3 owner=$4 mode=$5

# A folder that is already there keeps its owner and mode.
place() {
  if is_folder "$1" && [ -d "$2" ]; then merge "$1" "$2"; else mv -fT "$1" "$2"; fi
}

rm -rf $stage
mkdir $stage
tar -x -o -f - -C $stage
cat > /dev/null
[ "$owner" = 0:0 ] || chown -hR "$owner" $stage
[ -z "$mode" ] || find $stage -mindepth 1 ! -type l -exec chmod "$mode" {} +

source=$stage/$1
if ! exists "$source"; then
  source=$stage/$2
  if [ "$1" = "$2" ] || ! is_folder "$source"; then
    echo "the archive does not hold '$1'" >&2
    exit 1
  fi
  # A pattern that matched one file stands for that file.
  only=$(find "$source" -mindepth 1 -maxdepth 1)
  if exists "$only" && ! is_folder "$only"; then source=$only; fi
fi

if is_folder "$source"; then
  make_folder "$destination"
  merge "$source" "$destination"
else
  if [ -d "$destination" ] || [ "${destination%/}" != "$destination" ]; then
    destination=${destination%/}/${source##*/}
  fi
  make_folder "$(dirname "$destination")"
  place "$source" "$destination"
fi
rm -rf $stage
