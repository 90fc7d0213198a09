# Puts in __coppice_names the variables that are the user's, and not bash's own.
\builtin printf -v __coppice_all '"${!%s@}" ' {A..Z} {a..z} _
\builtin eval "__coppice_all=($__coppice_all)"
__coppice_names=()
for __coppice_name in "${__coppice_all[@]}"; do
  case $__coppice_name in
    BASH_ENV) __coppice_names+=("$__coppice_name") ;;
    __coppice_* | BASH | BASH_* | BASHOPTS | BASHPID | COMP_WORDBREAKS | DIRSTACK | E2B_SANDBOX_ID | EPOCHREALTIME) ;;
    EPOCHSECONDS | EUID | FUNCNAME | GROUPS | HISTCMD | LINENO | PIPESTATUS | PPID | PWD | RANDOM) ;;
    SECONDS | SHELLOPTS | SHLVL | SRANDOM | UID | _) ;;
    *) __coppice_names+=("$__coppice_name") ;;
  esac
done
