%% The application's processes, threads and listeners.
-module(tinymq_application_tests).
-include("tinymq_test.hrl").
-import(tinymq_support, [
    collect/1, eventually/1, kill_helpers/0, mailbox/0, next/0, on/2, push/2, push_all/2, waiters/2
]).

application_test_() ->
    [
        ?CASE(helpers_may_crash_and_the_module_reload, []),
        ?CASE(stopping_frees_everything, []),
        ?CASE(sockets_share_the_channels, [])
    ].

helpers_may_crash_and_the_module_reload() ->
    {ok, _} = tinymq:subscribe("a", now, self(), ?PERSISTENT),
    waiters(1, "b"),
    %% More than the mailbox may hold, so that a helper is watching it when it dies.
    push_all("a", lists:seq(1, 200000)),
    [kill_helpers() || _ <- lists:seq(1, 5)],
    code:purge(tinymq),
    {module, tinymq} = code:load_file(tinymq),
    ?assert(on("a", lists:seq(1, 200000)) =:= collect(200000)),
    push("b", still_waiting),
    ?assertEqual([still_waiting], next()).

threads() -> length([Name || Name <- filelib:wildcard("/proc/" ++ os:getpid() ++ "/task/*/comm"), is_ours(file:read_file(Name))]).
is_ours({ok, <<"tmq-", _/binary>>}) -> true;
is_ours(_) -> false.

stopping_frees_everything() ->
    Use = fun() ->
        {ok, _} = tinymq:listen(#{listen => 0}),
        {ok, _} = tinymq:subscribe(a, now, self()),
        {ok, _} = tinymq:subscribe(b, now, self(), ?PERSISTENT),
        push(c, 1)
    end,
    Monitors = process_info(self(), monitored_by),
    Cursor = Use(),
    ?assert(threads() > 0),
    ok = application:stop(tinymq),
    ?assertEqual({error, not_started}, tinymq:push(a, 1)),
    eventually(fun() -> threads() =:= 0 andalso process_info(self(), monitored_by) =:= Monitors end),
    ok = application:set_env(tinymq, max_age, forever),
    ?assertMatch({error, {{bad_environment, {max_age, forever}}, _}}, application:start(tinymq)),
    ok = application:set_env(tinymq, max_age, 60),
    ok = application:start(tinymq),
    ?assertMatch({gap, unknown, _, []}, tinymq:poll(c, Cursor, #{})),
    Use(),
    push(a, again),
    ?assertMatch([{_, _, [again]}], mailbox()).

sockets_share_the_channels() ->
    {ok, Port} = tinymq:listen(#{listen => "127.0.0.1:0", max_lag => "1mb", threads => 1}),
    {ok, Socket} = gen_tcp:connect({127, 0, 0, 1}, Port, [binary, {active, false}]),
    Expect = fun(Bytes) -> ?assertEqual({ok, Bytes}, gen_tcp:recv(Socket, byte_size(Bytes), ?PATIENCE)) end,
    Encoded = term_to_binary(never_decoded),
    {ok, _} = tinymq:subscribe("in", now, self()),
    ok = gen_tcp:send(Socket, ["*3\r\n$7\r\nPUBLISH\r\n$2\r\nin\r\n$", integer_to_list(byte_size(Encoded)), "\r\n", Encoded, "\r\n"]),
    Expect(<<":1\r\n">>),
    ?assertMatch({_, _, [Encoded]}, next()),
    ok = gen_tcp:send(Socket, "PSUBSCRIBE *\r\n"),
    Expect(<<"*3\r\n$10\r\npsubscribe\r\n$1\r\n*\r\n:1\r\n">>),
    push(out, <<"private">>),
    push("out", <<0, 255>>),
    Expect(<<"*4\r\n$8\r\npmessage\r\n$1\r\n*\r\n$3\r\nout\r\n$2\r\n", 0, 255, "\r\n">>),
    ?assertEqual("1\n", os:cmd("redis-cli -p " ++ integer_to_list(Port) ++ " publish in hello")),
    Expect(<<"*4\r\n$8\r\npmessage\r\n$1\r\n*\r\n$2\r\nin\r\n$5\r\nhello\r\n">>),
    ?assertMatch({ok, _, [Encoded, <<"hello">>]}, tinymq:poll("in", undefined)),
    ok = tinymq:stop_listening(Port),
    ?assertEqual({error, closed}, gen_tcp:recv(Socket, 0, ?PATIENCE)).
