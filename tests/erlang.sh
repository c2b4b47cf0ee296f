#!/usr/bin/env bash
# The OTP application: its tests on two OTP releases, and its use as a git dependency and in a release.
set -Eeuo pipefail
# shellcheck source=tests/support/scratch.sh
source "$(dirname "$0")/support/scratch.sh"
application=$checkout/bindings/erlang

eunit() {
    mkdir -p "$1/tinymq/ebin"
    erlc -Werror -Wall -o "$1/tinymq/ebin" "$application"/{src,test}/*.erl
    cp "$application/ebin/tinymq.app" "$1/tinymq/ebin"
    ln -s "$application/priv" "$1/tinymq/priv"
    erl -noshell -pa "$1/tinymq/ebin" -name tests@127.0.0.1 -setcookie "$RANDOM$RANDOM" -start_epmd false \
        -kernel inet_dist_use_interface '{127,0,0,1}' \
        -eval 'io:format("OTP ~s~n", [erlang:system_info(otp_release)]), halt(case eunit:test(tinymq_tests) of ok -> 0; _ -> 1 end).'
}

ERL_EPMD_PORT=$(erl -noshell -eval '{ok, S} = gen_tcp:listen(0, [{ip, loopback}]), {ok, P} = inet:port(S), io:write(P), halt().')
export ERL_EPMD_PORT ERL_EPMD_ADDRESS=127.0.0.1
epmd &

eunit system
if [[ -x $checkout/target/tools/otp29/bin/erl ]]; then
    PATH=$checkout/target/tools/otp29/bin:$PATH eunit newest
else
    echo "NOT TESTED: OTP 29, which scripts/install-tools fetches if there is micromamba" >&2
fi

# Runs a command in a folder, with its output in that folder's log, which is shown if it fails.
quietly_in() {
    if ! env -C "$1" timeout 600 "${@:2}" >"$1/log" 2>&1 </dev/null; then
        cat "$1/log"
        return 1
    fi
}

# Prints the Erlang or Elixir example from the docs.
example() { sed -n "/^\`\`\`$1\$/,/^\`\`\`\$/{/^\`\`\`\$/q;/^\`\`\`/!p}" "$checkout/docs/erlang.md"; }

echo "erl -pa"
erl -noshell -pa "$application/ebin" -eval "$(example erlang | sed '$s/\.$//'), halt()."

snapshot repository
# Unoptimised, and sharing the build folder: these test the packaging, not the compiler.
export CARGO_TARGET_DIR=$target TMQ_PROFILE=dev

echo "rebar3: a git dependency, in a release"
mkdir -p with_rebar3/src
cat >with_rebar3/rebar.config <<END
{deps, [{tinymq, {git, "file://$scratch/repository", {branch, "main"}}}]}.
{relx, [{release, {user, "1"}, [user_app]}, {mode, minimal}, {check_for_undefined_functions, false}]}.
END
echo '{application, user_app, [{vsn, "1"}, {description, ""}, {applications, [kernel, stdlib, tinymq]}]}.' >with_rebar3/src/user_app.app.src
quietly_in with_rebar3 rebar3 release
mv with_rebar3/_build/default/rel/user release
rm -rf with_rebar3
read -r system_lib erts_bin < <(erl -noshell -eval 'io:format("~s ~s~n", [code:lib_dir(), os:getenv("BINDIR")]), halt().')
ROOTDIR=$scratch/release BINDIR=$erts_bin "$erts_bin/erlexec" -noshell -mode embedded -boot release/releases/1/start \
    -boot_var SYSTEM_LIB_DIR "$system_lib" -eval '{ok, _} = tinymq:push(a, 1), {ok, _, [1]} = tinymq:poll(a, undefined), halt().'

echo "mix: a git dependency"
mkdir with_mix
cat >with_mix/mix.exs <<END
defmodule User.MixProject do
  use Mix.Project
  def project, do: [app: :user_app, version: "1.0.0", deps: [{:tinymq, git: "file://$scratch/repository"}]]
end
END
example elixir >with_mix/example.exs
export MIX_HOME=$scratch/mix LANG=C.UTF-8
quietly_in with_mix mix deps.get
quietly_in with_mix mix run example.exs
[[ $(tail -n 1 with_mix/log) == 'room.1: %{text: "hello"}' ]]
