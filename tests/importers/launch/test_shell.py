"""What a script starts. Where the text decides that, Bash itself is the oracle."""

import shutil
import subprocess

import pytest

from pdsim.core.errors import InputError
from pdsim.importers.launch.conversion import convert_launches
from pdsim.importers.launch.read import read_file

DECIDED = r"""
for i in {0..4..2} p{a,b} {08..10}; do S --x $i; done
for i in $(seq 2) $(seq 3 2 7) `seq -s, 0 2`; do S --x $i; done
n=2; for ((i = 0, j = 5; i < $n * 2; i++, j -= 2)); do S --x $i $j $((i < 2 ? -7 / 2 : 7 % i)); done
i=0; while [ $i -lt 3 ]; do i=$((i + 1)); [ $i = 2 ] && continue; S --x $i; done
i=0; until (( i >= 2 )); do ((i++)); let k=i*3; S --x $k $(expr $i + 1); done
i=0; while true; do ((i += 1)); if [[ $i -gt 2 ]]; then break; fi; S --x $i; done
a=(x "y  z"); a+=(w); a[5]=v; S --x "${a[@]}" ${#a[@]} ${!a[@]} ${a[1]} "${a[*]}" ${a[@]:1:2} $a
a=(1 2 3); i=1; S --x ${a[i+1]} ${a[$i]} ${a[-1]} $((a[0] + ${a[1]})) ${a[$((i - 1))]}
A=(--x 1  # a comment<NL>  --y "2"); e=(); S "${A[@]}" "${e[@]}"
declare -A m=([a]=1 [b]="x y"); k=b; m[c]=3; S --x ${m[$k]} ${m[c]} ${m["a"]}
p=/a/b.c.d; S --x ${p##*/} ${p%.*} ${p%%.*} ${p#/} ${p//./-} ${p/b/B} ${p^^} ${#p} ${p:3:3}
e=; S --x ${e:-a b} "x${e-c}" ${e:+d} ${N1:=4} $N1 ${N2:-${N3:-5}} ${N1:+--y $N1} "${N4:-"q"}"
r=v; v=7; s=a; s+=b; S --x ${!r} $s "a $v  $s" '$v' \$v "\$v" a"b"'c'$v $'d' "$(echo "$v")x"
f() { local x=$1; shift; S --x $x $# "$@"; }; x=0; f 1 2 3; f 4; S --x $x
f() { [ "$1" = no ] && return 1; echo "$(($1 * 2))"; }; f no || S --x $(f 4)
for m in a bb c; do case $m in a|c) t=1;; b*) t=2;; esac; S --x $t; done
for n in 0 1 2; do if ((!n)); then S -x a; elif test $n = 1; then S -y b; else S -z c; fi; done
a=1; b=; [ ! -z "$a" -a "$b" = "" ] && S --x 1
a=1; b=; [[ -n $b || ( $a == 1* && $a =~ ^[0-9]$ ) ]] && S --x 2
IFS=, read -ra h <<< "a,b,c"; for x in "${h[@]}"; do S --x $x; done; l=d,e; S --x ${l//,/ }
x=1; (x=2; S --x $x) & wait; S --x $x > /dev/null --y 3 2>&1
c="S --x 1"; c="$c --y 2"; eval "$c"; $c --z 3
X=5 bash -c 'S --x $X $1' _ 6; export Y=7; bash <<EOF<NL>S --x ${Y} \$Y<NL>EOF
while [[ $# -gt 0 ]]; do T=$1; shift; done; [ -z "$T" ] && T=4; S --x $T $(printf '%s-' a b)
c=$(printf '%q ' --x "a  b" --y 1); eval "S $c"
# S --x 1 \<NL>S --x=\<NL>2 \<NL>  --y 3
S --x 1 \<NL>  `# a comment` \<NL>  --y 2<NL>S --x `echo 3`
T=2; if [ "$USE_MORE" = true ]; then T=4; fi; S --x $T
S --x 1; if [ a = a ]; then exit 0; fi; S --x 2
"""
SERVER = "python -m sglang.launch_server --model-path qwen3-8b"
PREFILL, DECODE = (f"{SERVER} --disaggregation-mode {role}" for role in ("prefill", "decode"))


@pytest.fixture
def read(tmp_path):
    def read_(text, **given):
        (tmp_path / "launch.sh").write_text(text)
        found = read_file(tmp_path / "launch.sh", given)
        conversion = convert_launches(found.launches)
        return found, conversion.keys, "\n".join(found.warnings + conversion.warnings)

    return read_


@pytest.mark.skipif(not shutil.which("bash"), reason="needs Bash")
@pytest.mark.parametrize("script", DECIDED.strip().splitlines())
def test_the_commands_are_those_that_bash_would_run(read, script):
    script = script.replace("<NL>", "\n").replace("S ", "sglang serve ")
    stub = 'exec 3>&1; sglang() { shift; echo "$@" >&3; }; export -f sglang\n'
    printed = subprocess.check_output(["bash", "-c", stub + script], text=True, timeout=10)
    launches = read(script)[0].launches
    ours = [" ".join(map(" ".join, launch.settings.items())) for launch in launches]
    assert ours == printed.replace("--x=", "--x ").splitlines()
    assert all("very same" in doubt for launch in launches for doubt in launch.doubts)


@pytest.mark.parametrize(
    ("script", "warning"),
    [
        (f"for h in $HOSTS; do {DECODE}; done", "counted once, since $HOSTS is not known"),
        (f"for i in $(seq $N); do {DECODE}; done", "since $(seq ...) is not known"),
        (f"for ((i=0; i<N; i++)); do {DECODE}; done", "since $N is not known"),
        (f"for i in ${{!H[@]}}; do {DECODE}; done", "counted once"),
        (f"for f in hosts/*; do {DECODE}; done", "counted once"),
        (f"while read h; do {DECODE}; done < hosts", "the loop at"),
        (f"for i in 1 2; do ping $i || continue; {DECODE}; done", "cannot be decided"),
        (f"[ -f x ] && {DECODE}", "cannot be decided"),
        (f"if [ $RANK = 1 ]; then {DECODE}; fi", "the condition on $RANK at"),
        (f"case $(hostname) in a) {DECODE};; esac", "the condition on $(hostname ...) at"),
        (f"srun -N 4 {DECODE}", "srun may start it any number of times"),
        (f"T=2; if [ -f x ]; then T=4; fi; {DECODE} --tp $T", "$T (set under the condition at"),
        (f"f() {{ T=2; [ -f x ] && return; T=4; }}; f; {DECODE} --tp $T", "$T (set unless"),
        (f"{DECODE} --tp $(nproc)", "$(nproc ...) is not known"),
        (f"{DECODE} --tp $(echo 2 | tr 2 4)", "$(echo ...) is not known"),
        (f"{DECODE} --tp <size> --dp 1", "<size> is not known"),
        (f'{DECODE} "$@"', "$@ is not known, and may hold more flags"),
        (f"{DECODE}\n  --tp 2", "--tp follow no command"),
        (f"{DECODE}; source common.sh", "common.sh was not found"),
        (f"{DECODE}; bash more.sh", "any server that it starts is left out"),
        (f"{DECODE}; f() {{ {DECODE}; }}", "does not come to this server"),
        (f"{DECODE}; {DECODE} --tp 2", "differs from"),
        (f"{DECODE}; {SERVER}", "neither prefill nor decode"),
        (f"{DECODE}; python -m dynamo.trtllm --disaggregation-mode decode", "was not read"),
        (f"CUDA_VISIBLE_DEVICES=0,1 {DECODE} --tq 2", "is given 2 GPUs"),
        (f"{DECODE}; sglang-router --decode http://a --decode http://b", "lists 2 decode servers"),
        (f"{DECODE}; fi fi )", "not understood"),
        ("", "found no decode server"),
    ],
)
def test_what_the_text_leaves_open_is_named(read, script, warning):
    assert warning in read(f"{PREFILL}\n{script}")[2]


@pytest.mark.parametrize(
    ("script", "replicas"),
    [
        (f"for r in 0 1 0 1 0 1; do {DECODE} --nnodes 2 --node-rank $r; done", 3),
        (f"for r in 1 2 3 4; do {DECODE} --nnodes 2 --node-rank $(cat $r); done", 2),
        (f"if [ -f x ]; then {DECODE} --port 1; else {DECODE} --port 2; fi", 1),
        (f"while true; do {DECODE}; sleep 1; done", 1),
        (f"n=0; while :; do ((n++)); {DECODE} --port $n; done", 1),
        (f"{DECODE}; break", 1),
        (f'[ -z "$KEY" ] && exit 1; cd x && {DECODE} & {DECODE}', 2),
        (f"for h in a b; do ssh $h 'docker exec c {DECODE}'; done", 2),
        (f"for rate in 1 2 3; do {DECODE} & bench $rate; pkill -f sglang; done", 1),
        (f"cat <<EOF | ssh a\n{DECODE}\nEOF\n{DECODE}", 2),
        (f"cat <<EOF\nUsage: {DECODE}\nEOF\n{DECODE}", 1),
        (f"cat > d.sh <<EOF\n{DECODE}\nEOF\nbash d.sh; ./d.sh", 2),
    ],
)
def test_replicas(read, script, replicas):
    assert read(f"{PREFILL}\n{script}")[1]["decode.replicas"] == replicas


def test_flags_before_an_undecided_one_are_kept(read):
    script = f'A="--tp 4"; if [ -d x ]; then A+=" --dp 2"; fi; {PREFILL} $A --page-size 8'
    _, keys, warnings = read(script)
    assert (keys["prefill.tp_size"], keys["page_size"]) == (4, 8) and "$A (set under" in warnings


def test_a_script_for_either_role_is_read_for_each(read):
    script = 'R=$1; case "$R" in prefill) T=2;; decode) T=${TP:-4};; *) exit 1;; esac\n'
    script += f"{SERVER} --disaggregation-mode $R --tp $T"
    found, keys, warnings = read(script)
    assert (keys["prefill.tp_size"], keys["decode.tp_size"], found.unset) == (2, 4, ["TP"])
    assert "$1 picks the role" in warnings
    assert read(script, **{"1": "decode", "TP": "8"})[1]["decode.tp_size"] == 8


def test_a_flag_may_pick_the_role(read):
    script = "while (($#)); do case $1 in --prefill) P=1;; --decode) P=0;; esac; shift; done\n"
    script += f"if [ $P = 1 ]; then {PREFILL}; else {DECODE} --tp 2; fi"
    _, keys, warnings = read(script)
    assert keys["decode.tp_size"] == 2 and "$1 picks the role" in warnings


def test_the_recipes_of_a_makefile(read):
    server = "\t@vllm serve qwen3-8b \\\n --kv-transfer-config.kv_role kv_both"
    keys = read(f"decode:\n{server} -tp 2\n\nprefill:\n{server}")[1]
    assert (keys["prefill.tp_size"], keys["decode.tp_size"]) == (1, 2)


def test_compose_takes_its_variables_from_the_host(read, tmp_path):
    (tmp_path / ".env").write_text("TP=4")
    service = "{environment: {DP: 8}, command: '%s --tp ${TP:-2} --dp ${DP:-${OTHER:-2}}'}"
    found, keys, _ = read(f"services: {{a: {service % PREFILL}}}")
    assert (keys["prefill.tp_size"], keys["prefill.dp_size"]) == (4, 2) and "DP" in found.unset


def test_files_beside_the_script_are_followed(read, tmp_path):
    (tmp_path / "common.sh").write_text("TP=2")
    (tmp_path / "flags.yaml").write_text("tp_size: 4\npage-size: 8")
    (tmp_path / "one.sh").write_text(f"{SERVER} --disaggregation-mode $1 --config /x/flags.yaml $2")
    script = '. "$(dirname "$0")/common.sh"; bash one.sh prefill "--tp $TP"; ./one.sh decode'
    _, keys, warnings = read(script)
    assert (keys["prefill.tp_size"], keys["decode.tp_size"], keys["page_size"]) == (2, 4, 8)
    assert not warnings


def test_markdown_is_read_by_its_blocks(read):
    page = f"Don't worry:\n```sh\nT=2\n$ {PREFILL}\n```\nThen (1):\n```\n{DECODE} --tp $T $X\n```"
    _, keys, warnings = read(page)
    assert keys["decode.tp_size"] == 2 and "launch.sh:8: $X" in warnings


@pytest.mark.parametrize(
    "around",
    [
        "{} 1 -tp 2\n{} 2\npython toy_proxy_server.py --prefiller-ports 2 --decoder-ports 1",
        "{} 1 -tp 2 > decode.log\n{} 2 > prefill.log",
        "# The decoder\n{} 1 -tp 2\n# The prefiller\n{} 2",
        "{} $DECODE_PORT -tp 2\n{} $PREFILL_PORT",
    ],
)
def test_the_roles_of_vllm_servers_that_are_both(read, around):
    server = """vllm serve qwen3-8b --kv-transfer-config '{"kv_role": "kv_both"}' --port"""
    keys = read(around.format(server, server))[1]
    assert (keys["prefill.tp_size"], keys["decode.tp_size"]) == (1, 2)


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("ls", "found no command"),
        ("f() { f; }; f", "nest too deeply"),
        ("a=x; while true; do a=$a$a; done", "past the limit"),
        ("echo {1..999999999}", "past the limit"),
        ("kind: Pod\nspec:\n  {{- toYaml .Values | nindent 2 }}", "helm template"),
        ("kind: Pod\n  spec: x\n y", "not valid YAML"),
    ],
)
def test_refusals(read, text, message):
    with pytest.raises(InputError, match=message):
        read(text)
