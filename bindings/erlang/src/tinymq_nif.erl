%% @private
%% Stubs for the native functions. It cannot be upgraded while loaded, so it holds nothing else.
-module(tinymq_nif).

-export([start/5, stop/0, set_max_age/1, push/3, push_dirty/3, push_term/2, now/1, poll/4, poll_dirty/4]).
-export([wait/4, wait_dirty/4, follow/4, follow_pattern/4, leave/3, subscribers/1, stats/0]).
-export([cursor/0, poll_pattern/4]).
-export([listen/1, stop_listening/1, attach/2, next_task/2, resume/2, forget/1]).
-export_type([name/0, polled/0, lane/0, task/0]).
-on_load(load/0).

-type name() :: binary() | string() | {binary()}.
-type polled() :: {tinymq:timestamp(), [term()], 0 | tinymq:missed()}.
-type lane() :: local | remote.
-type task() ::
    {send, pid(), term()}
    | {watch, pid()}
    | {check, pid(), Sent :: pos_integer(), Foreign :: non_neg_integer()}
    | {log, logger:level(), binary()}.
-type or_failure(Result) :: Result | tinymq:failure().

-define(NATIVE, erlang:nif_error(not_loaded)).

-spec load() -> ok | {error, term()}.
load() ->
    Priv =
        case code:priv_dir(tinymq) of
            %% The folder has another name, as with `erl -pa bindings/erlang/ebin'.
            {error, bad_name} -> filename:join(filename:dirname(filename:dirname(code:where_is_file("tinymq.app"))), "priv");
            Folder -> Folder
        end,
    erlang:load_nif(filename:join(Priv, "tinymq_nif"), 0).

-spec start(non_neg_integer(), non_neg_integer(), non_neg_integer(), non_neg_integer(), non_neg_integer()) -> or_failure(ok).
start(_MaxAgeMs, _MaxMemory, _MaxMessage, _MaxName, _MaxPattern) -> ?NATIVE.

-spec stop() -> ok.
stop() -> ?NATIVE.

-spec set_max_age(non_neg_integer()) -> or_failure(ok).
set_max_age(_Milliseconds) -> ?NATIVE.

-spec push(name(), 0 | 1, binary()) -> or_failure(tinymq:timestamp() | heavy).
push(_Name, _Mark, _Payload) -> ?NATIVE.

-spec push_dirty(name(), 0 | 1, binary()) -> or_failure(tinymq:timestamp()).
push_dirty(_Name, _Mark, _Payload) -> ?NATIVE.

-spec push_term(name(), term()) -> or_failure(tinymq:timestamp()).
push_term(_Name, _Term) -> ?NATIVE.

-spec now(name()) -> or_failure(tinymq:timestamp()).
now(_Name) -> ?NATIVE.

-spec cursor() -> or_failure(tinymq:timestamp()).
cursor() -> ?NATIVE.

-spec poll(name(), tinymq:since(), pos_integer(), boolean()) -> or_failure(polled() | heavy).
poll(_Name, _Since, _Limit, _TellGaps) -> ?NATIVE.

-spec poll_dirty(name(), tinymq:since(), pos_integer(), boolean()) -> or_failure(polled()).
poll_dirty(_Name, _Since, _Limit, _TellGaps) -> ?NATIVE.

-spec poll_pattern(name(), boolean(), tinymq:since(), pos_integer()) -> or_failure(polled()).
poll_pattern(_Glob, _AsString, _Since, _Limit) -> ?NATIVE.

-spec wait(name(), tinymq:since(), pid(), binary() | none) -> or_failure(tinymq:timestamp() | heavy).
wait(_Name, _Since, _Pid, _Label) -> ?NATIVE.

-spec wait_dirty(name(), tinymq:since(), pid(), binary() | none) -> or_failure(tinymq:timestamp()).
wait_dirty(_Name, _Since, _Pid, _Label) -> ?NATIVE.

-spec follow(name(), tinymq:since(), pid(), binary()) -> or_failure(tinymq:timestamp()).
follow(_Name, _Since, _Pid, _Label) -> ?NATIVE.

-spec follow_pattern(name(), boolean(), tinymq:since(), pid()) -> or_failure(ok).
follow_pattern(_Glob, _AsString, _Since, _Pid) -> ?NATIVE.

-spec leave(name(), boolean(), pid()) -> or_failure(ok).
leave(_Name, _IsPattern, _Pid) -> ?NATIVE.

-spec subscribers(name()) -> or_failure(non_neg_integer()).
subscribers(_Name) -> ?NATIVE.

-spec stats() -> or_failure(#{atom() => non_neg_integer()}).
stats() -> ?NATIVE.

-spec listen([binary()]) -> or_failure(inet:port_number()).
listen(_Flags) -> ?NATIVE.

-spec stop_listening(inet:port_number()) -> or_failure(ok).
stop_listening(_Port) -> ?NATIVE.

-spec attach(lane(), pid()) -> or_failure(ok).
attach(_Lane, _Helper) -> ?NATIVE.

-spec next_task(lane(), non_neg_integer()) -> or_failure({pos_integer(), task()} | none).
next_task(_Lane, _Done) -> ?NATIVE.

-spec resume(pid(), non_neg_integer()) -> or_failure(ok).
resume(_Pid, _Foreign) -> ?NATIVE.

-spec forget(pid()) -> or_failure(ok).
forget(_Pid) -> ?NATIVE.
