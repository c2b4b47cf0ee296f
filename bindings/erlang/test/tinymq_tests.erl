-module(tinymq_tests).
-include_lib("eunit/include/eunit.hrl").
-export([log/2, relay/1]).

-define(PERSISTENT, #{persistent => true}).
-define(PATIENCE, 30000).
-define(CASE(Name, Environment), {atom_to_list(Name), {timeout, 120, {spawn, fun() -> with_tinymq(Environment, fun Name/0) end}}}).

tinymq_test_() ->
    [
        ?CASE(polls_resume_exactly, []),
        ?CASE(any_term_comes_back_equal, []),
        ?CASE(any_term_names_a_channel, []),
        ?CASE(a_subscription_fires_once, []),
        ?CASE(last_is_shared_by_all_callers, []),
        ?CASE(history_ages, [{max_age, 0}]),
        ?CASE(gaps_are_told_or_logged, []),
        ?CASE(persistent_subscriptions_and_patterns, []),
        ?CASE(one_cursor_polls_and_replays_a_pattern, []),
        ?CASE(a_delivery_resumes_its_pattern_while_processes_push, []),
        ?CASE(a_missing_beginning_is_told_but_not_logged, []),
        ?CASE(last_tells_of_an_expired_message_once, [{max_age, 0.5}]),
        ?CASE(last_forgets_only_the_oldest_idle_channels, []),
        ?CASE(messages_expire_by_the_clock_when_timestamps_run_ahead, [{max_age, 0.5}]),
        ?CASE(persistent_by_default, [{persistent, true}]),
        ?CASE(unsubscribe_is_final, []),
        ?CASE(a_stalled_subscriber_falls_behind_in_the_log, [{max_memory, 4 bsl 20}]),
        ?CASE(unrelated_mail_does_not_starve_a_subscriber, []),
        ?CASE(dead_subscribers_leave, []),
        ?CASE(bad_arguments, [{max_message, 100}]),
        ?CASE(heavy_calls, []),
        ?CASE(a_killed_pusher_strands_no_waiter, []),
        ?CASE(every_publishers_order_holds, []),
        ?CASE(helpers_may_crash_and_the_module_reload, []),
        ?CASE(stopping_frees_everything, []),
        ?CASE(sockets_share_the_channels, []),
        ?CASE(subscribers_on_another_node, []),
        ?CASE(a_broadcast_crosses_to_each_node_once, [])
    ].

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

any_term_comes_back_equal() ->
    Terms = [
        self(), make_ref(), fun lists:sort/1, fun() -> self() end, hd(erlang:ports()), #{a => [1 | 2], 1.0 => {}}, <<>>,
        <<1:3>>, term_to_binary(stays_a_binary), 1 bsl 200, "text", atomics:new(1, []), binary:copy(<<"x">>, 100000)
    ],
    {ok, _} = tinymq:subscribe(a, now, self(), ?PERSISTENT),
    push_all(a, Terms),
    ?assertEqual(on(a, Terms), collect(length(Terms))),
    [?assertMatch({ok, _, Terms}, tinymq:poll(a, undefined)) || _ <- [decoded, remembered]].

any_term_names_a_channel() ->
    Long = lists:duplicate(1000, $é),
    Same = [{"é☃", <<"é☃"/utf8>>}, {"", <<>>}, {Long, unicode:characters_to_binary(Long)}],
    [?assertMatch({ok, _, [same]}, (push(String, same) > 0) andalso tinymq:poll(Binary, undefined)) || {String, Binary} <- Same],
    Distinct = [a, "a", ["a"], {a}, {<<"a">>}, 1, 1.0, [-1], [16#D800], [$a | b], term_to_binary(a, [{minor_version, 2}]), self()],
    [push(Channel, Channel) || Channel <- Distinct],
    [?assertMatch({ok, _, [Channel]}, tinymq:poll(Channel, undefined)) || Channel <- Distinct].

a_subscription_fires_once() ->
    {ok, _} = tinymq:subscribe("a", now, self()),
    register(by_name, self()),
    {ok, _} = tinymq:subscribe(<<"a">>, now, by_name),
    ?assertEqual({1, []}, {tinymq:subscribers("a"), mailbox()}),
    First = push("a", 1),
    [{From, First, [1]}] = mailbox(),
    push_all("a", [2, 3]),
    ?assertEqual({true, 0, []}, {is_pid(From), tinymq:subscribers("a"), mailbox()}),
    {ok, Cursor} = tinymq:subscribe("a", First, self()),
    ?assertEqual([{From, Cursor, [2, 3]}], mailbox()),
    {ok, _} = tinymq:subscribe("a", Cursor, self()),
    Fourth = push("a", 4),
    ?assertEqual([{From, Fourth, [4]}], mailbox()).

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

persistent_subscriptions_and_patterns() ->
    Cursor = push("a", before),
    push("a", 1),
    {ok, Cursor} = tinymq:subscribe("a", Cursor, self(), ?PERSISTENT),
    {ok, _} = tinymq:subscribe(<<"a">>, now, self(), ?PERSISTENT),
    ok = tinymq:psubscribe("s*", self()),
    ok = tinymq:psubscribe(<<"*b">>, self()),
    [push(Channel, Message) || {Channel, Message} <- [{<<"sé"/utf8>>, 2}, {"a", 3}, {b, unmatched}, {"ab", 4}]],
    ?assertEqual([{"a", 1}, {"sé", 2}, {"a", 3}, {<<"ab">>, 4}], collect(4)),
    ?assertEqual({2, 2}, {tinymq:subscribers("sb"), stat(patterns)}),
    ok = tinymq:punsubscribe(<<"s*">>, self()),
    push("s", unmatched),
    Last = push("a", 5),
    ?assertEqual({"a", Last, [5]}, next()).

%% A channel changes its form at its eighth message, and at its first large one.
light_and_heavy() -> [{"light", [1, 2]}, {"many", lists:seq(1, 50)}, {"big", [1, binary:copy(<<"x">>, 10000)]}].

one_cursor_polls_and_replays_a_pattern() ->
    Check = fun({Prefix, Messages}) ->
        {Pattern, Channels} = {Prefix ++ "*", [Prefix ++ [Last] || Last <- "aé"]},
        push(hd(Channels), early),
        Start = tinymq:cursor(),
        push("other", unmatched),
        [First | Rest] = All = [{Channel, Message} || Message <- Messages, Channel <- Channels],
        [push(Channel, Message) || {Channel, Message} <- All],
        [?assertMatch({ok, _, Messages}, tinymq:poll(Channel, Start, #{})) || Channel <- Channels],
        {ok, Cursor, [First]} = tinymq:ppoll(Pattern, Start, #{limit => 1}),
        {ok, End, Rest} = tinymq:ppoll(Pattern, Cursor, #{}),
        [?assertMatch({ok, _, []}, tinymq:ppoll(Pattern, None, #{})) || None <- [End, now, tinymq:cursor()]],
        Binary = list_to_binary(hd(Channels)),
        ?assertMatch({ok, _, [{Binary, early} | _]}, tinymq:ppoll(list_to_binary(Pattern), undefined, #{})),
        ?assertMatch({gap, unknown, _, [{_, early} | All]}, tinymq:ppoll(Pattern, 1, #{})),
        ok = tinymq:psubscribe(Pattern, Cursor, self()),
        push(Prefix, live),
        ?assertEqual(Rest ++ [{Prefix, live}], collect(length(All)))
    end,
    lists:foreach(Check, light_and_heavy()).

a_delivery_resumes_its_pattern_while_processes_push() ->
    {Publishers, Each, Start} = {[1, 2, 3], 3000, tinymq:cursor()},
    Publish = fun(Publisher) ->
        [
            push("c" ++ integer_to_list(max(N rem 7, N rem 2 * N)), {Publisher, N}) > 0 andalso N rem 10 =:= 0 andalso timer:sleep(1)
         || N <- lists:seq(1, Each)
        ]
    end,
    Done = maps:from_keys(Publishers, Each),
    Resume = fun
        Loop(_, Seen) when Seen =:= Done ->
            ok;
        Loop(Cursor, Seen) ->
            ok = tinymq:psubscribe("c*", Cursor, self()),
            First = next(),
            ok = tinymq:punsubscribe("c*", self()),
            %% As if it crashed with deliveries unread.
            Read = lists:sublist([First | mailbox()], 20),
            Messages = lists:flatmap(fun({_, _, List}) -> List end, Read),
            Loop(element(2, lists:last(Read)), lists:foldl(fun in_order/2, Seen, Messages))
    end,
    together([fun() -> Resume(Start, #{}) end | [fun() -> Publish(Publisher) end || Publisher <- Publishers]]).

in_order({Publisher, N}, Seen) -> N = maps:get(Publisher, Seen, 0) + 1, Seen#{Publisher => N}.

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

persistent_by_default() ->
    {ok, _} = tinymq:subscribe("a", now, self()),
    push_all("a", lists:seq(1, 100000)),
    ?assert(on("a", lists:seq(1, 100000)) =:= collect(100000)).

unsubscribe_is_final() ->
    Flood = spawn_link(fun Loop() -> push("a", x), erlang:yield(), Loop() end),
    lists:foreach(
        fun(N) ->
            {ok, _} = tinymq:subscribe("a", now, self(), #{persistent => N rem 2 =:= 0}),
            ok = tinymq:unsubscribe("a", self()),
            mailbox(),
            timer:sleep(N rem 3 div 2),
            ?assertEqual([], mailbox())
        end,
        lists:seq(1, 600)
    ),
    unlink(Flood),
    exit(Flood, kill).

a_stalled_subscriber_falls_behind_in_the_log() ->
    {ok, _} = tinymq:subscribe("a", now, self(), ?PERSISTENT),
    [push_all("a", lists:seq(First, First + 999)) =:= ok andalso timer:sleep(1) || First <- lists:seq(1, 1000000, 1000)],
    {message_queue_len, Length} = process_info(self(), message_queue_len),
    ?assert(Length < 600),
    Read = fun
        Loop(1000001, Gaps) ->
            Gaps;
        Loop(Next, Gaps) ->
            case next() of
                {tinymq_gap, "a", _, Missed} -> Loop(Next + Missed, Gaps + 1);
                {"a", _, [Next | _] = Messages} -> Loop(Next + length(Messages), Gaps)
            end
    end,
    ?assert(Read(1, 0) > 0).

unrelated_mail_does_not_starve_a_subscriber() ->
    [self() ! unread || _ <- lists:seq(1, 1000)],
    {ok, _} = tinymq:subscribe("a", now, self(), ?PERSISTENT),
    [?assertEqual([{"a", N}], push("a", N) > 0 andalso collect(1)) || N <- lists:seq(1, 1000)],
    {ok, _} = timer:send_interval(1, tick),
    Large = binary:copy(<<"x">>, 5000000),
    [?assert([{"a", Large}] =:= (push("a", Large) > 0 andalso collect(1))) || _ <- [1, 2, 3]].

dead_subscribers_leave() ->
    Pid = spawn(timer, sleep, [infinity]),
    [{ok, _} = tinymq:subscribe(N, now, Pid, #{persistent => N rem 2 =:= 0}) || N <- lists:seq(1, 1000)],
    ok = tinymq:psubscribe("*", Pid),
    eventually(fun() -> length(element(2, process_info(Pid, monitored_by))) =:= 1 end),
    exit(Pid, kill),
    Gone = fun() -> {stat(channels), stat(patterns), stat(processes)} =:= {0, 0, 0} end,
    eventually(Gone),
    {ok, _} = tinymq:subscribe(a, now, Pid),
    eventually(Gone).

bad_arguments() ->
    [
        ?assertError(badarg, apply(tinymq, Function, Arguments))
     || {Function, Arguments} <- [
            {poll, [a, yesterday]}, {poll, [a, 1.5]}, {poll, [a, now, #{limit => 0}]}, {poll, [a, now, []]},
            {subscribe, [a, now, name]}, {subscribe, [a, "now", self()]}, {subscribe, [a, now, self(), #{persistant => true}]},
            {unsubscribe, [a, 1]}, {psubscribe, [atom, self()]}, {set_global_age, [-1]}, {listen, [nothing]},
            {listen, [[{threads, {}}]]}, {stop_listening, [-1]}, {psubscribe, ["*", last, self()]},
            {ppoll, ["*", last, #{}]}, {ppoll, [atom, now, #{}]}, {ppoll, ["*", now, #{limit => 0}]}
        ]
    ],
    ?assertEqual({error, {message_too_large, 100}}, tinymq:push(a, lists:seq(1, 1000))),
    Endless = lists:foldl(fun(_, Half) -> {Half, Half} end, <<0:8000>>, lists:seq(1, 60)),
    ?assertEqual({error, {message_too_large, 100}}, tinymq:push(a, Endless)),
    ?assertEqual({error, {name_too_large, 4096}}, tinymq:push(lists:duplicate(5000, $a), 1)),
    ?assertEqual({error, {pattern_too_large, 1024}}, tinymq:psubscribe(lists:duplicate(2000, $*), self())),
    ?assertMatch({error, <<"unexpected argument '--lisen", _/binary>>}, tinymq:listen(#{lisen => 0})).

waiters(Count, Channel) ->
    Test = self(),
    Wait = fun() -> {ok, _} = tinymq:subscribe(Channel, now, self()), receive {_, _, Messages} -> Test ! Messages end end,
    [spawn_link(Wait) || _ <- lists:seq(1, Count)],
    eventually(fun() -> tinymq:subscribers(Channel) =:= Count end).

heavy_calls() ->
    waiters(100000, crowd),
    push(crowd, hello),
    ?assertEqual(0, tinymq:subscribers(crowd)),
    [[hello] = next() || _ <- lists:seq(1, 100000)],
    push_all(long, lists:seq(1, 1000000)),
    {ok, _, Million} = tinymq:poll(long, undefined),
    ?assert(Million =:= lists:seq(1, 1000000)),
    Large = {binary:copy(<<"x">>, 15000000), lists:seq(1, 3000000)},
    {ok, _} = tinymq:subscribe(large, now, self()),
    push(large, Large),
    {ok, _} = tinymq:subscribe(large, undefined, self()),
    ?assert([[Large], [Large]] =:= [Messages || {_, _, Messages} <- mailbox()]).

a_killed_pusher_strands_no_waiter() ->
    waiters(50000, a),
    Pusher = spawn(fun() -> push(a, hello) end),
    [hello] = next(),
    exit(Pusher, kill),
    [[hello] = next() || _ <- lists:seq(2, 50000)].

every_publishers_order_holds() ->
    {Publishers, Each, Start} = {lists:seq(1, 8), 10000, tinymq:now("c0")},
    Until = fun
        Loop(_, _, _, 0) -> ok;
        Loop(Get, Cursor, Seen, Left) ->
            {Next, Messages} = Get(Cursor),
            Loop(Get, Next, lists:foldl(fun in_order/2, Seen, Messages), Left - length(Messages))
    end,
    Read = fun(Get) -> Until(Get, Start, #{}, length(Publishers) * Each) end,
    Receive = fun(_) -> {_, Cursor, Messages} = next(), {Cursor, Messages} end,
    Poll = fun(Cursor) -> {ok, Next, Messages} = tinymq:poll("all", Cursor, #{}), {Next, Messages} end,
    Resubscribe = fun(Cursor) -> {ok, _} = tinymq:subscribe("all", Cursor, self()), Receive(Cursor) end,
    Follow = fun() -> {ok, _} = tinymq:subscribe("all", Start, self(), ?PERSISTENT), Read(Receive) end,
    Match = fun() -> ok = tinymq:psubscribe("c*", self()), Read(Receive) end,
    Publish = fun(Publisher) ->
        eventually(fun() -> stat(patterns) =:= 1 orelse stat(pushed) > 0 end),
        [push(Channel, {Publisher, N}) || N <- lists:seq(1, Each), Channel <- ["all", [$c, $0 + N div 7 rem 5]]]
    end,
    Readers = [fun() -> Read(Get) end || Get <- [Poll, Resubscribe, Resubscribe, Resubscribe]],
    together([Match, Follow | Readers] ++ [fun() -> Publish(Publisher) end || Publisher <- Publishers]).

kill_helpers() ->
    Helpers = fun() -> [Pid || {_, Pid, worker, _} <- supervisor:which_children(tinymq_sup), is_pid(Pid)] end,
    Old = Helpers(),
    [exit(Pid, kill) || Pid <- Old],
    eventually(fun() -> length(Helpers() -- Old) =:= 2 end).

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

relay(To) ->
    receive go -> ok end,
    (fun Loop() -> receive Message -> To ! Message, Loop() end end)().

start_peer() ->
    peer:start_link(#{
        name => peer:random_name(),
        host => "127.0.0.1",
        longnames => true,
        args => ["-pa", filename:dirname(code:which(?MODULE)), "-setcookie", atom_to_list(erlang:get_cookie()), "-kernel", "inet_dist_use_interface", "{127,0,0,1}"]
    }).

a_broadcast_crosses_to_each_node_once() ->
    [{ok, Peer, Node}, {ok, Bystander, _}] = [start_peer(), start_peer()],
    ok = erpc:call(Node, application, start, [tinymq]),
    Joined = fun(Where) -> length(erpc:call(Where, pg, get_members, [tinymq_relay:scope(), tinymq_relay])) =:= 2 end,
    eventually(fun() -> Joined(node()) andalso Joined(Node) end),
    Idle = [spawn(Node, timer, sleep, [infinity]) || _ <- lists:seq(1, 50)],
    [{ok, _} = erpc:call(Node, tinymq, subscribe, [{room, 1}, now, Pid, ?PERSISTENT]) || Pid <- Idle],
    Sent = fun() -> {ok, Count} = net_kernel:node_info(Node, out), Count end,
    {Before, Messages} = {Sent(), [{N, self()} || N <- lists:seq(1, 1000)]},
    [{ok, _} = tinymq:broadcast({room, 1}, Message) || Message <- Messages],
    ?assert(Sent() - Before < 1100),
    Has = fun(Where, Channel, All) -> element(3, erpc:call(Where, tinymq, poll, [Channel, undefined])) =:= All end,
    eventually(fun() -> Has(Node, {room, 1}, Messages) end),
    ?assert(Has(node(), {room, 1}, Messages)),
    Scope = whereis(tinymq_relay:scope()),
    exit(Scope, kill),
    eventually(fun() -> not lists:member(whereis(tinymq_relay:scope()), [Scope, undefined]) andalso Joined(node()) end),
    eventually(fun() -> {ok, _} = erpc:call(Node, tinymq, broadcast, ["back", <<"x">>]), not Has(node(), "back", []) end),
    [peer:stop(Each) || Each <- [Peer, Bystander]].

subscribers_on_another_node() ->
    {ok, Peer, Node} = start_peer(),
    Remote = spawn(Node, ?MODULE, relay, [self()]),
    {ok, _} = tinymq:subscribe(a, now, Remote, ?PERSISTENT),
    push_all(a, lists:seq(1, 300000)),
    Length = fun() -> element(2, erpc:call(Node, erlang, process_info, [Remote, message_queue_len])) end,
    eventually(fun() -> Length() >= 128 end),
    timer:sleep(300),
    ?assert(Length() < 600),
    kill_helpers(),
    Remote ! go,
    ?assert(on(a, lists:seq(1, 300000)) =:= collect(300000)),
    {ok, _} = tinymq:subscribe(b, now, Remote),
    Timestamp = push(b, once),
    ?assertMatch({From, Timestamp, [once]} when is_pid(From), next()),
    peer:stop(Peer),
    eventually(fun() -> stat(processes) + tinymq:subscribers(a) =:= 0 end).
