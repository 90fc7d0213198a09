# The host puts this before copy.sh and docker-copy.sh, each of which sets `owner` and defines `place`.
exists() { [ -e "$1" ] || [ -L "$1" ]; }
is_folder() { [ -d "$1" ] && [ ! -L "$1" ]; }

make_folder() {
  if [ -d "$1" ]; then return; fi
  make_folder "$(dirname "$1")"
  mkdir "$1"
  [ -z "$owner" ] || chown "$owner" "$1"
}

merge() {
  local entry
  for entry in "$1"/* "$1"/.[!.]* "$1"/..?*; do
    if exists "$entry"; then place "$entry" "$2/${entry##*/}"; fi
  done
}
