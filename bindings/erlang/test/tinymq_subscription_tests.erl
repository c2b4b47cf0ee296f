%% One-shot and persistent subscriptions, to channels and to patterns.
-module(tinymq_subscription_tests).
-include("tinymq_test.hrl").
-import(tinymq_support, [
    collect/1, eventually/1, light_and_heavy/0, mailbox/0, next/0, on/2, push/2, push_all/2, stat/1,
    together/1
]).

subscription_test_() ->
    [
        ?CASE(a_subscription_fires_once, []),
        ?CASE(persistent_subscriptions_and_patterns, []),
        ?CASE(one_cursor_polls_and_replays_a_pattern, []),
        ?CASE(a_delivery_resumes_its_pattern_while_processes_push, []),
        ?CASE(persistent_by_default, [{persistent, true}]),
        ?CASE(unsubscribe_is_final, []),
        ?CASE(dead_subscribers_leave, [])
    ].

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
            Loop(element(2, lists:last(Read)), lists:foldl(fun tinymq_support:in_order/2, Seen, Messages))
    end,
    together([fun() -> Resume(Start, #{}) end | [fun() -> Publish(Publisher) end || Publisher <- Publishers]]).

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
