%% Polls, cursors, gaps and age.
-module(tinymq_history_tests).
-include("tinymq_test.hrl").
-export([log/2]).
-import(tinymq_support, [eventually/1, light_and_heavy/0, mailbox/0, next/0, push/2, push_all/2, stat/1, together/1]).

history_test_() ->
    [
        ?CASE(polls_resume_exactly, []),
        ?CASE(last_is_shared_by_all_callers, []),
        ?CASE(history_ages, [{max_age, 0}]),
        ?CASE(gaps_are_told_or_logged, []),
        ?CASE(a_missing_beginning_is_told_but_not_logged, []),
        ?CASE(last_tells_of_an_expired_message_once, [{max_age, 0.5}]),
        ?CASE(last_forgets_only_the_oldest_idle_channels, []),
        ?CASE(messages_expire_by_the_clock_when_timestamps_run_ahead, [{max_age, 0.5}])
    ].

polls_resume_exactly() ->
    Start = tinymq:now("a"),
    ?assert(abs(Start - os:system_time(microsecond)) < 5000000),
    First = push("a", 1),
    push_all("a", [2, 3]),
    {ok, Cursor, [1, 2, 3]} = tinymq:poll("a", Start),
    ?assertMatch({ok, _, [2, 3]}, tinymq:poll("a", First)),
    [?assertMatch({ok, _, [1, 2, 3]}, tinymq:poll("a", All)) || All <- [undefined, 0, -5]],
    [?assertMatch({ok, _, []}, tinymq:poll("a", None)) || None <- [now, Cursor, Cursor + 3600000000, 1 bsl 100]],
    ?assertEqual({ok, First, [1]}, tinymq:poll("a", Start, #{limit => 1})),
    lists:foreach(
        fun(N) ->
            Now = tinymq:now("b"),
            push("b", N),
            {ok, _, [N]} = tinymq:poll("b", Now)
        end,
        lists:seq(1, 20000)
    ).

last_is_shared_by_all_callers() ->
    push("a", 1),
    together([fun() -> {ok, _, [1]} = tinymq:poll("a", last) end]),
    {ok, _} = tinymq:subscribe("a", last, self()),
    push_all("a", [2, 3]),
    ?assertMatch([{_, _, [2]}], mailbox()),
    ?assertMatch({ok, _, [3]}, tinymq:poll("a", last)),
    Test = self(),
    Take = fun(N) -> push("a", N), {ok, _, Taken} = tinymq:poll("a", last), Test ! Taken end,
    together([fun() -> lists:foreach(Take, lists:seq(First, 20000, 4)) end || First <- [1, 2, 3, 4]]),
    ?assert(lists:sort(lists:append(mailbox())) =:= lists:seq(1, 20000)).

history_ages() ->
    {ok, _} = tinymq:subscribe("a", now, self()),
    push("a", live),
    ?assertMatch([{_, _, [live]}], mailbox()),
    eventually(fun() -> stat(channels) =:= 0 end),
    ok = tinymq:set_global_age(60),
    push("a", kept),
    timer:sleep(20),
    ?assertMatch({ok, _, [kept]}, tinymq:poll("a", undefined)).

log(#{msg := {Format, Arguments}}, #{config := Test}) when is_list(Format) -> Test ! {logged, lists:flatten(io_lib:format(Format, Arguments))};
log(_, _) -> ok.

gaps_are_told_or_logged() ->
    push("a", 1),
    ?assertMatch({gap, unknown, _, [1]}, tinymq:poll("a", 1, #{})),
    {ok, _} = tinymq:subscribe("a", 1, self(), #{}),
    ?assertMatch([{tinymq_gap, "a", _, unknown}, {_, _, [1]}], mailbox()),
    {ok, _} = tinymq:subscribe(empty, 1, self(), #{}),
    push(empty, 2),
    ?assertMatch([{tinymq_gap, empty, _, unknown}, {_, _, [2]}], mailbox()),
    ok = logger:add_handler(test, ?MODULE, #{config => self()}),
    Gaps = stat(gaps),
    ?assertMatch({ok, _, [1]}, tinymq:poll("a", 1)),
    ?assertMatch({logged, "tinymq: a caller may have missed messages on \"a\"" ++ _}, next()),
    ok = logger:remove_handler(test),
    ?assertEqual(Gaps + 1, stat(gaps)).

expire_all() ->
    ok = tinymq:set_global_age(0),
    eventually(fun() -> stat(messages) =:= 0 end),
    ok = tinymq:set_global_age(60).

a_missing_beginning_is_told_but_not_logged() ->
    [push_all(Name ++ Use, Messages) || {Name, Messages} <- light_and_heavy(), Use <- ["", ".poll", ".wait"]],
    expire_all(),
    ok = logger:add_handler(test, ?MODULE, #{config => self()}),
    Check = fun({Name, _}) ->
        [push(Name ++ Use, tail) || Use <- ["", ".poll", ".wait"]],
        ?assertMatch({ok, _, [tail]}, tinymq:poll(Name ++ ".poll", last)),
        {ok, _} = tinymq:subscribe(Name ++ ".wait", last, self()),
        ?assertMatch({_, _, [tail]}, next()),
        ?assertMatch({ok, _, [tail]}, tinymq:poll(Name, undefined)),
        {ok, _} = tinymq:subscribe(Name, undefined, self()),
        ?assertMatch({_, _, [tail]}, next()),
        [?assertMatch({gap, _, _, [tail]}, tinymq:poll(Name, All, #{})) || All <- [undefined, 0]],
        ?assertMatch({gap, _, _, [{Name, tail}]}, tinymq:ppoll(Name, undefined, #{})),
        Told = fun() -> ?assertMatch([{tinymq_gap, _, _, _}, {_, _, [tail]}], [next() || _ <- [gap, messages]]) end,
        [{{ok, _}, ok} = {tinymq:subscribe(Name, undefined, self(), Options), Told()} || Options <- [#{}, ?PERSISTENT]],
        ok = tinymq:psubscribe(Name, undefined, self()),
        Told()
    end,
    lists:foreach(Check, light_and_heavy()),
    ?assertMatch({ok, _, []}, tinymq:poll(unused, undefined, #{})),
    %% Lines are logged in order, so none came before this one.
    {ok, _, []} = tinymq:poll("stale", 1),
    ?assertMatch({logged, "tinymq: a caller may have missed messages on \"stale\"" ++ _}, next()),
    ok = logger:remove_handler(test).

last_tells_of_an_expired_message_once() ->
    Poll = fun(Channel) -> tinymq:poll(Channel, last, #{}) end,
    Prepare = fun({Name, Messages}) ->
        {ok, _, []} = Poll({unseen, Name}),
        [push_all({Use, Name}, Messages) || Use <- [unseen, seen, partly_seen, never_polled, followed]],
        {ok, _, Messages} = Poll({seen, Name}),
        {ok, _, [_]} = tinymq:poll({partly_seen, Name}, last, #{limit => 1})
    end,
    lists:foreach(Prepare, light_and_heavy()),
    eventually(fun() -> stat(channels) =:= 0 end),
    %% Longer than the interval between sweeps.
    timer:sleep(5500),
    Check = fun({Name, _}) ->
        [?assertMatch({gap, _, _, []}, Poll({Use, Name})) || Use <- [unseen, partly_seen, never_polled]],
        {ok, _} = tinymq:subscribe({followed, Name}, last, self(), ?PERSISTENT),
        ?assertMatch({tinymq_gap, {followed, Name}, _, _}, next()),
        [?assertMatch({Use, {ok, _, []}}, {Use, Poll({Use, Name})}) || Use <- [unseen, seen, partly_seen, never_polled, followed]]
    end,
    lists:foreach(Check, light_and_heavy()).

last_forgets_only_the_oldest_idle_channels() ->
    Poll = fun(Channel) -> tinymq:poll(Channel, last, #{}) end,
    [{ok, _, [1]} = (push(Channel, 1) > 0 andalso Poll(Channel)) || Channel <- [old, recent]],
    expire_all(),
    push(with_history, 1),
    {ok, _, [1]} = Poll(with_history),
    %% 64 MB of names, with a look at one channel after each 8 MB.
    [
        {ok, _, []} = Poll(if N rem 2000 =:= 0 -> recent; true -> <<N:32000>> end)
     || N <- lists:seq(1, 16000)
    ],
    [?assertMatch({ok, _, []}, Poll(Channel)) || Channel <- [with_history, recent]],
    ?assertMatch({gap, _, _, []}, Poll(old)).

messages_expire_by_the_clock_when_timestamps_run_ahead() ->
    IsAhead = fun() -> tinymq:cursor() - os:system_time(microsecond) > 1500000 end,
    Deadline = erlang:monotonic_time(second) + 20,
    Empties = lists:duplicate(10000, <<>>),
    Flood = fun Loop(Channel) ->
        push_all(Channel, Empties),
        IsAhead() orelse erlang:monotonic_time(second) > Deadline orelse Loop(Channel)
    end,
    together([fun() -> Flood(Channel) end || Channel <- [<<"a">>, <<"b">>]]),
    erlang:monotonic_time(second) > Deadline andalso
        io:format(user, "NOT TESTED: timestamps ahead of the clock, which takes a million pushes a second~n", []),
    Start = tinymq:cursor(),
    [push_all(Name, Messages) || {Name, Messages} <- light_and_heavy()],
    [?assertMatch({ok, _, Messages}, tinymq:poll(Name, Start, #{})) || {Name, Messages} <- light_and_heavy()],
    %% Longer than max_age, and shorter than the lead.
    timer:sleep(600),
    [?assertMatch({gap, _, _, []}, tinymq:poll(Name, undefined, #{})) || Name <- ["a", "b", "light", "many", "big"]],
    ?assertMatch({gap, _, _, []}, tinymq:ppoll("*", Start, #{})),
    eventually(fun() -> stat(messages) =:= 0 end).
