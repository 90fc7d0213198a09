# Goes on from the last shell's state, or from one that an earlier release left on the disk.
[[ -s $__coppice_file ]] || __coppice_file=$__coppice_old_file
if [[ -s $__coppice_file ]]; then
  @list-variables@
  IFS= read -rd '' __coppice_code < "$__coppice_file"
  if [[ $__coppice_file == "$__coppice_old_file" ]]; then
    __coppice_code+=$'IFS=$\' \\t\\n\'; builtin unset -f __coppice_list __coppice_save; builtin shopt -u extglob'
  fi
  # A function may have been defined while this was on.
  shopt -s extglob
  unset -v "${__coppice_names[@]}"
  eval "unset -v \"\${!__coppice_@}\"; $__coppice_code"
else
  unset -v __coppice_file __coppice_old_file
fi > /dev/null 2>&1
