/** Seeded steps that do what they like to their shell, short of ending it. Each prints the same at every run. */
import fc from 'fast-check';

const one = fc.constantFrom;

const printing = one(
  'echo first line; echo two > /dev/stderr; echo three',
  'echo over > /dev/stdout; echo more >> /proc/self/fd/2',
  'printf "no newline"',
  "printf 'a\\0b\\r\\n\\377\\303\\251\\033[1m'",
  'echo both | tee /dev/stderr',
  'seq 700 | tr "\\n" " " >&2',
  'cat; read -r line; echo "read: $?"',
  '[ -p /dev/stdout ] && [ -p /dev/stderr ] && echo pipes',
  "cat <<'END'\n$HOME `id` \\\nEND\n:",
  'echo "it\'s" \'"$x"\' \\\n  continued # a comment\n:',
  '(sleep 0.05; echo late) & wait $!',
);
const failing = one(
  'nothing-here',
  'false',
  '(exit 200)',
  'cd /nowhere',
  'echo > /nowhere/f',
  '(set -eu; echo "$unset_name"; echo never)',
  'yes | head -1; echo "${PIPESTATUS[*]}"',
  'return',
  'break',
  '(ulimit -f 0; trap "" XFSZ; echo text > /tmp/full)',
);
const descriptors = one(
  'exec 3>&1; echo three >&3',
  'echo still >&3',
  'exec 3>&- 4>&- 5>&- 6>&- 7>&- 8>&- 10>&- 255>&-',
  'exec 4>&1 > /tmp/aside; echo aside; exec >&4; cat /tmp/aside',
  'exec 2> /dev/null',
  'exec 2>&1',
  "exec 5<<< $'one\\ntwo'",
  'read -r -u 5 line; echo "$line"',
);
const changing = one(
  'cd /tmp',
  'cd; mkdir -p "a b" && cd "a b"',
  'pushd /usr > /dev/null',
  'x=$((x + 1)); export y="$x $\'\\n\'"',
  'unset x y',
  'list+=("a  b"); declare -A map; map[k$x]=v',
  'set -- one "two words"',
  'IFS=:',
  'unset IFS',
  'umask 077',
  'shopt -s extglob\nkind() { case $1 in +([0-9])) echo number ;; *) echo word ;; esac; }\nshopt -u extglob',
  'shopt -s expand_aliases nullglob; alias hello="echo aliased"',
  'unalias -a; shopt -u nullglob',
  'declare() { echo own declare; }; trap() { echo own trap; }; declare; trap; unset -f trap',
  'unset -f declare',
  'trap "echo bye" EXIT',
  'trap "echo signalled" USR1; kill -USR1 $$',
  'set -o pipefail -C; echo > /tmp/once; echo > /tmp/once; set +C',
  'set -x; echo traced; set +x',
  'saved=$PATH PATH=/nowhere; ls; PATH=$saved',
  'sudo find /tmp /var/tmp /dev/shm -mindepth 1 -delete',
  'export TMPDIR=/nowhere',
  '(exit 7) & job=$!; wait $job',
);
const asking = one(
  'echo "$? $# $* $x $y"',
  'pwd; dirs; echo "$OLDPWD"; umask',
  'builtin declare -p list x',
  'kind 12; hello',
  'trap -p; alias; compgen -A function | grep -vx mark',
  'echo /nowhere/*; echo "$SHELLOPTS"',
);

const part = fc.oneof(printing, failing, descriptors, changing, changing, asking, asking);
const step = fc.tuple(fc.array(part, { minLength: 1, maxLength: 3 }), one('; ', '\n'));

export const generateSteps = (seed, count) =>
  fc.sample(step, { seed, numRuns: count }).map(([parts, between]) => parts.join(between));
