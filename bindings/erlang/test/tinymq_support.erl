%% Helpers that the test modules share.
-module(tinymq_support).
-include("tinymq_test.hrl").
-export([
    collect/1, eventually/1, in_order/2, kill_helpers/0, light_and_heavy/0, mailbox/0, next/0, on/2, push/2, push_all/2,
    stat/1, together/1, waiters/2, with_tinymq/2
]).

with_tinymq(Environment, Test) ->
    ok = logger:set_handler_config(default, level, none),
    ok = application:load(tinymq),
    [application:set_env(tinymq, Key, Value) || {Key, Value} <- Environment],
    ok = application:start(tinymq),
    try
        Test()
    after
        application:stop(tinymq),
        application:unload(tinymq)
    end.

next() -> receive Message -> Message after ?PATIENCE -> error(nothing_arrived) end.
mailbox() -> receive Message -> [Message | mailbox()] after 0 -> [] end.
push(Channel, Message) -> {ok, Timestamp} = tinymq:push(Channel, Message), Timestamp.
push_all(Channel, Messages) -> lists:foreach(fun(Message) -> push(Channel, Message) end, Messages).
stat(Name) -> maps:get(Name, tinymq:stats()).

eventually(Holds) -> eventually(Holds, ?PATIENCE).
eventually(Holds, Tries) when Tries > 0 -> Holds() orelse (timer:sleep(1) =:= ok andalso eventually(Holds, Tries - 1)).

%% The next Count messages of a persistent subscription, however they are grouped.
collect(Count) when Count =< 0 -> [];
collect(Count) ->
    receive {Channel, _, Messages} -> [{Channel, M} || M <- Messages] ++ collect(Count - length(Messages))
    after ?PATIENCE -> error({missing, Count})
    end.

on(Channel, Messages) -> [{Channel, Message} || Message <- Messages].

together(Funs) ->
    [receive {'DOWN', Monitor, _, _, Why} -> ?assertEqual(normal, Why) end || {_, Monitor} <- [spawn_monitor(F) || F <- Funs]].

%% A channel changes its form at its eighth message, and at its first large one.
light_and_heavy() -> [{"light", [1, 2]}, {"many", lists:seq(1, 50)}, {"big", [1, binary:copy(<<"x">>, 10000)]}].

in_order({Publisher, N}, Seen) -> N = maps:get(Publisher, Seen, 0) + 1, Seen#{Publisher => N}.

waiters(Count, Channel) ->
    Test = self(),
    Wait = fun() -> {ok, _} = tinymq:subscribe(Channel, now, self()), receive {_, _, Messages} -> Test ! Messages end end,
    [spawn_link(Wait) || _ <- lists:seq(1, Count)],
    eventually(fun() -> tinymq:subscribers(Channel) =:= Count end).

kill_helpers() ->
    Helpers = fun() -> [Pid || {_, Pid, worker, _} <- supervisor:which_children(tinymq_sup), is_pid(Pid)] end,
    Old = Helpers(),
    [exit(Pid, kill) || Pid <- Old],
    eventually(fun() -> length(Helpers() -- Old) =:= 2 end).
