# Writes code that gives a new bash this one's state. It runs in a throwaway copy of the shell, among the user's aliases,
# functions and options. Those come last in the code, since they change how the rest would be read.
__coppice_options=$SHELLOPTS __coppice_shopts=$BASHOPTS
\builtin set +aeukvxC +o posix -B
\builtin shopt -u expand_aliases nocasematch extdebug
builtin trap -p > "$__coppice_file"
builtin trap - DEBUG ERR RETURN EXIT
builtin mapfile __coppice_traps < "$__coppice_file"
@list-variables@
{
  builtin printf 'cd -- %q\nunset -v OLDPWD\n' "${PWD-/}"
  for ((__coppice_at = ${#DIRSTACK[@]} - 1; __coppice_at > 0; __coppice_at--)); do
    builtin printf 'pushd -n -- %q\n' "${DIRSTACK[__coppice_at]}"
  done
  builtin umask -p
  (($# == 0)) || { builtin printf 'set --' && builtin printf ' %q' "$@" && builtin echo; }
  for __coppice_name in "${!BASH_ALIASES[@]}"; do
    builtin printf 'alias -- %q\n' "$__coppice_name=${BASH_ALIASES[$__coppice_name]}"
  done
  ((${#__coppice_names[@]} == 0)) || builtin declare -p "${__coppice_names[@]}"
  if [[ $__coppice_keeps_options ]]; then
    builtin shopt -p
    builtin echo 'shopt -s extglob'
  fi
  builtin declare -f
  builtin echo '{ builtin shopt -u extglob'
  if [[ $__coppice_keeps_options ]]; then
    for __coppice_line in "${__coppice_traps[@]}"; do
      [[ $__coppice_line != 'trap -- '* ]] || builtin printf 'builtin '
      builtin printf %s "$__coppice_line"
    done
    builtin echo "builtin shopt -s ${__coppice_shopts//:/ }"
    builtin echo "builtin set +hB -o ${__coppice_options//:/ -o }"
  fi
  builtin echo '}'
} > "$__coppice_file" && [[ -s $__coppice_file ]]
