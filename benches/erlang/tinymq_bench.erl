%% tinymq beside the gen_server stand-in and OTP's pg, taking turns. Prints Markdown tables.
-module(tinymq_bench).
-export([main/0]).

-define(RUNS, 5).

main() ->
    {ok, _} = pg:start(pg),
    io:format("| Work | tinymq | Peer | Ratio |~n|---|---|---|---|~n"),
    compare("push", stand_in, fun(Api) -> pushes(Api, 1, 200000) end),
    compare("push from 100 processes", stand_in, fun(Api) -> pushes(Api, 100, 2000) end),
    compare("poll of 100 messages", stand_in, fun polls/1),
    compare("1,000 processes that subscribe again each time", stand_in, fun(Api) -> fan_out(Api, once, 200, 1) end),
    compare("the same, where the peer stays subscribed", pg, fun(Api) -> fan_out(Api, once, 200, 1) end),
    compare("1,000 persistent subscribers", pg, fun(Api) -> fan_out(Api, persistent, 5000, 100) end),
    io:format("~n| Call | Took | Longest on a normal scheduler |~n|---|---|---|~n"),
    with(tinymq, fun(_) -> long_calls() end),
    halt().

with(tinymq, Work) -> ok = application:start(tinymq), try Work(tinymq) after quietly(fun() -> application:stop(tinymq) end) end;
with(stand_in, Work) -> {ok, Pid} = stand_in:start(), try Work(stand_in) after gen_server:stop(Pid, shutdown, infinity) end;
with(pg, Work) -> Work(pg).

quietly(Fun) -> logger:set_primary_config(level, warning), Fun().

compare(Name, Peer, Work) ->
    {Ours, Theirs} = lists:unzip([{with(tinymq, Work), with(Peer, Work)} || _ <- lists:seq(1, ?RUNS)]),
    [A, B] = [lists:nth(?RUNS div 2 + 1, lists:sort(Rates)) / 1.0e6 || Rates <- [Ours, Theirs]],
    io:format("| ~s | ~.2f M/s | ~s ~.2f M/s | ~.1f |~n", [Name, A, string:replace(atom_to_list(Peer), "_", "-"), B, A / B]).

message(N) -> {price, N, <<"forty bytes or so of text that goes with it">>}.
repeat(Count, Fun) -> lists:foreach(Fun, lists:seq(1, Count)).
rate(Count, Fun) -> Count * 1.0e6 / element(1, timer:tc(Fun)).

in_processes(Funs) -> [receive {'DOWN', Monitor, _, _, Why} -> normal = Why end || {_, Monitor} <- [spawn_monitor(F) || F <- Funs]].

pushes(Api, Processes, Each) ->
    Push = fun(Channel) -> fun() -> repeat(Each, fun(N) -> {ok, _} = Api:push(Channel, message(N)) end) end end,
    rate(Processes * Each, fun() -> in_processes([Push("room " ++ integer_to_list(P)) || P <- lists:seq(1, Processes)]) end).

polls(Api) ->
    Since = Api:now("a"),
    repeat(100, fun(N) -> Api:push("a", message(N)) end),
    Poll = fun(_) -> {ok, _, Messages} = Api:poll("a", Since), 100 = length(Messages) end,
    rate(20000, fun() -> in_processes([fun() -> repeat(20000, Poll) end]) end).

%% Publishes a burst when all subscribers have had the one before. Each checks the order.
fan_out(Api, Kind, Count, Burst) ->
    Me = self(),
    Pids = [spawn(fun() -> Cursor = join(Api, Kind), Me ! ready, listen(Me, Api, Kind, Cursor, 0, Burst) end) || _ <- lists:seq(1, 1000)],
    Await = fun() -> [receive ready -> ok end || _ <- Pids] end,
    Await(),
    Publish = fun(N) -> publish(Api, message(N)), N rem Burst =:= 0 andalso Await() end,
    Rate = rate(1000 * Count, fun() -> repeat(Count, Publish) end),
    [exit(Pid, kill) || Pid <- Pids],
    timer:sleep(100),
    Rate.

join(pg, _) -> pg:join(a, self());
join(Api, once) -> Api:now("a");
join(tinymq, persistent) -> tinymq:subscribe("a", now, self(), #{persistent => true}).

publish(pg, Message) -> [Pid ! Message || Pid <- pg:get_local_members(a)];
publish(Api, Message) -> Api:push("a", Message).

listen(Publisher, Api, Kind, Cursor, Seen, Burst) ->
    Kind =:= once andalso Api =/= pg andalso Api:subscribe("a", Cursor, self()),
    {Next, Messages} = receive {price, _, _} = One -> {Cursor, [One]}; {_, Timestamp, Many} -> {Timestamp, Many} end,
    Total = lists:foldl(fun({price, N, _}, Before) -> N = Before + 1 end, Seen, Messages),
    Total rem Burst =:= 0 andalso (Publisher ! ready),
    listen(Publisher, Api, Kind, Next, Total, Burst).

long_calls() ->
    Me = self(),
    Waiters = [spawn(fun() -> tinymq:subscribe(crowd, now, self()), Me ! ready, receive stop -> ok end end) || _ <- lists:seq(1, 100000)],
    [receive ready -> ok end || _ <- Waiters],
    watch("a push to 100,000 waiters", fun() -> fun() -> tinymq:push(crowd, hello) end end),
    [Pid ! stop || Pid <- Waiters],
    repeat(1000000, fun(N) -> tinymq:push(long, message(N)) end),
    watch("a poll of 1,000,000 messages", fun() -> fun() -> {ok, _, [_ | _]} = tinymq:poll(long, undefined) end end),
    Large = fun() -> {binary:copy(<<"x">>, 15000000), lists:seq(1, 3000000)} end,
    watch("a push of a 30 MB term", fun() -> Term = Large(), fun() -> {ok, _} = tinymq:push(large, Term) end end),
    watch("a poll of that term", fun() -> fun() -> {ok, _, [_]} = tinymq:poll(large, undefined) end end).

%% Reports the longest that the caller ran unbroken, by erlang:system_monitor. Dirty schedulers do not count.
watch(Name, Prepare) ->
    Me = self(),
    Pid = spawn(fun() ->
        Call = Prepare(),
        garbage_collect(),
        Me ! prepared,
        receive go -> Me ! {took, element(1, timer:tc(Call))} end,
        receive stop -> ok end
    end),
    receive prepared -> timer:sleep(500) end,
    erlang:system_monitor(self(), [{long_schedule, 1}]),
    Pid ! go,
    Took = receive {took, Microseconds} -> Microseconds / 1000 end,
    timer:sleep(100),
    erlang:system_monitor(undefined),
    Pid ! stop,
    Longest = case longest(Pid, 0) of 0 -> "under 1"; Milliseconds -> integer_to_list(Milliseconds) end,
    io:format("| ~s | ~b ms | ~s ms |~n", [Name, round(Took), Longest]).

longest(Pid, SoFar) ->
    receive {monitor, Who, long_schedule, Info} -> longest(Pid, if Who =:= Pid -> max(SoFar, proplists:get_value(timeout, Info)); true -> SoFar end)
    after 0 -> SoFar
    end.
