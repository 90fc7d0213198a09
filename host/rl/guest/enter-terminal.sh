# Follows the restoring of a step's state. Undoes what would end a person's shell, or fire when it does.
\builtin set +euvx
\builtin trap - DEBUG ERR RETURN EXIT
if [[ $- == *i* ]]; then
  \builtin set -o monitor -o history -o emacs
  \builtin shopt -s expand_aliases checkwinsize
  \builtin export TERM=xterm-256color
  \builtin unset -v TMOUT PROMPT_COMMAND
  PS1='step @step@ \w \$ '
  PS2='> '
fi
