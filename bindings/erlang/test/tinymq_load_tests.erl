%% Floods, crowds and slow subscribers.
-module(tinymq_load_tests).
-include("tinymq_test.hrl").
-import(tinymq_support, [
    collect/1, eventually/1, mailbox/0, next/0, push/2, push_all/2, stat/1, together/1, waiters/2
]).

load_test_() ->
    [
        ?CASE(a_stalled_subscriber_falls_behind_in_the_log, [{max_memory, 4 bsl 20}]),
        ?CASE(unrelated_mail_does_not_starve_a_subscriber, []),
        ?CASE(heavy_calls, []),
        ?CASE(a_killed_pusher_strands_no_waiter, []),
        ?CASE(every_publishers_order_holds, [])
    ].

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
            Loop(Get, Next, lists:foldl(fun tinymq_support:in_order/2, Seen, Messages), Left - length(Messages))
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
